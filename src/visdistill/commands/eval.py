"""Scoring a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from visdistill.commands.steps.building import ModelSpec, predictor_for
from visdistill.commands.steps.loading import (
    averaging,
    inference_settings,
    open_with_data,
    quickened,
    reusing_memory,
)
from visdistill.commands.steps.opening import Data
from visdistill.console import say
from visdistill.data.catalog import Catalog, Item
from visdistill.errors import UserError, suggest
from visdistill.structures import Scores
from visdistill.tasks import TASKS
from visdistill.training.evaluation import evaluate, scored_split


def eval(
    model: ModelSpec, data: Data, *, split: str | None = None, trust: Sequence[str] = (), **options: Any
) -> Scores:
    """Scores a PyTorch or ONNX model on `split`: by default `test` if the data has one, otherwise `val`.

    `options` are the fields of `Inference`.
    """
    settings = inference_settings(options)
    opened, catalog = open_with_data(model, data, settings, trust)
    splits = catalog.splits | {"all": [item for items in catalog.splits.values() for item in items]}
    split = split or _default_split(catalog, splits["all"], opened.card.seen)
    if not splits.get(split):
        raise UserError(f"The data has no labelled split {split!r}. {suggest(split, splits)}")
    predictor = predictor_for(quickened(opened), catalog, **averaging(settings, opened))
    with reusing_memory(splits[split]):
        scores = evaluate(TASKS[catalog.task], predictor, splits[split])
    return replace(scores, details={"split": split, **scores.details})


def _default_split(data: Catalog, items: list[Item], seen: list[str]) -> str:
    """A folder with no splits is scored whole, unless it is the one that the model learned from."""
    split = scored_split(data)
    unsplit = split == "val" and (data.made_validation or not data.splits["val"])
    if unsplit and set(seen).isdisjoint(item.fingerprint for item in items):
        say(f"The model did not learn from this data, so all {len(items):,} labelled images are scored.")
        return "all"
    return split
