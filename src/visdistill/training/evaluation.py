"""The one evaluation, for PyTorch and ONNX models alike."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from visdistill import ranks
from visdistill.console import track
from visdistill.data.catalog import Catalog, Item
from visdistill.structures import Scores
from visdistill.tasks.task import Piece, Predictor, Scorer, Task

T = TypeVar("T")


@torch.inference_mode()
def predictions(task: Task, predictor: Predictor, items: Sequence[Item], label: str) -> Iterator[Piece]:
    yield from task.predict(predictor, track(items, label, len(items)))


def evaluate(task: Task, predictor: Predictor, items: Sequence[Item], label: str = "Scoring") -> Scores:
    """Each process scores its stretch of the items, and all get the result for the whole."""
    own = ranks.shard(items)

    def score() -> Scorer:
        scorer = task.scorer(predictor.classes)
        for piece in predictions(task, predictor, own, label):
            scorer.update(piece.prediction, piece.sample.target)
        return scorer

    whole, *others = ranks.on_each(score)
    for scorer in others:
        whole.absorb(scorer)
    return whole.result()


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced."""
    count = min(most, len(items))
    return [items[int((index + 0.5) * len(items) / count)] for index in range(count)]


def scored_split(data: Catalog) -> str:
    return "test" if data.splits.get("test") else "val"
