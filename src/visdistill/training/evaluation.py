"""The one evaluation, for PyTorch and ONNX models alike."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from visdistill.console import track
from visdistill.data.catalog import Catalog, Item
from visdistill.structures import Scores
from visdistill.tasks.task import Piece, Predictor, Task

T = TypeVar("T")


@torch.inference_mode()
def predictions(task: Task, predictor: Predictor, items: Sequence[Item], label: str) -> Iterator[Piece]:
    yield from task.predict(predictor, track(items, label, len(items)))


def evaluate(task: Task, predictor: Predictor, items: Sequence[Item], label: str = "Scoring") -> Scores:
    scorer = task.scorer(predictor.classes)
    for piece in predictions(task, predictor, items, label):
        scorer.update(piece.prediction, piece.sample.target)
    return scorer.result()


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced."""
    count = min(most, len(items))
    return [items[int((index + 0.5) * len(items) / count)] for index in range(count)]


def scored_split(data: Catalog) -> str:
    return "test" if data.splits.get("test") else "val"
