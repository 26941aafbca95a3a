"""Scoring a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from visdistill.commands.steps.building import ModelSpec, predictor_for
from visdistill.commands.steps.loading import averaging, inference_settings, open_with_data
from visdistill.commands.steps.opening import Data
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
    split = split or scored_split(catalog)
    if not catalog.splits.get(split):
        raise UserError(f"The data has no labelled split {split!r}. {suggest(split, catalog.splits)}")
    predictor = predictor_for(opened, catalog, **averaging(settings, opened))
    scores = evaluate(TASKS[catalog.task], predictor, catalog.splits[split])
    return replace(scores, details={"split": split, **scores.details})
