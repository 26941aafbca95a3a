"""Measuring a run's models, and recording the results."""

import copy
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from visdistill.commands.steps.building import predictor_for
from visdistill.commands.steps.regions import RegionScorer
from visdistill.config.budgets import Budgets, DeviceBudgets
from visdistill.data.catalog import Catalog
from visdistill.deploy.costs import file_costs, full_precision, model_costs
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.deploy.stopwatch import processor
from visdistill.metrics.classification import agreement
from visdistill.models.model import Model
from visdistill.models.resizing import resize
from visdistill.reporting import bill, verdict
from visdistill.reporting.gains import gain_between, gain_over_seeds, gains_by_part
from visdistill.reporting.records import (
    Comparison,
    DataRecord,
    LatencyConditions,
    ModelRecord,
    RecipeRecord,
    Results,
)
from visdistill.reporting.terminal import show_results
from visdistill.structures import Scores
from visdistill.tasks import TASKS
from visdistill.tasks.task import Predictor
from visdistill.training.evaluation import evaluate, scored_split

_PER_IMAGE_DETAILS = ("predictions", "worst")


class Evidence:
    """Every model is scored on the same images, in full precision, and timed on the same input."""

    def __init__(self, data: Catalog, name: str, device: torch.device) -> None:
        self.data, self.name, self.device, self.task = data, name, device, TASKS[data.task]
        self.split = scored_split(data)
        self.items = data.splits[self.split]
        self.models: dict[str, Model | OnnxModel] = {}
        self.predictors: dict[str, Predictor] = {}
        self.scores: dict[str, Scores] = {}
        self._facts: dict[str, dict[str, Any]] = {}
        self._held_out: dict[str, dict[str, int]] = {}
        """The labels of each class, in each split that was scored."""
        self._chosen_on: str | None = None

    def score(
        self, role: str, model: Model | OnnxModel, file: Path | None = None, seconds: float | None = None
    ) -> Scores:
        self.models[role], self.predictors[role] = model, predictor_for(model, self.data)
        self.scores[role] = self._evaluate(role, self.split, by_region=role in ("baseline", "student"))
        self._facts[role] = {"bytes": file and file.stat().st_size, "train_seconds": seconds}
        return self.scores[role]

    def score_files(self, fp32: Path, int8: Path | None) -> None:
        for role, file in (("onnx", fp32), ("int8", int8)):
            if file:
                self.score(role, OnnxModel(file, self.data.bands), file)

    def on_val(self, role: str) -> float:
        """The score to choose a model by, so that a test split chooses nothing."""
        self._chosen_on = "val"
        return (self.scores[role] if self.split == "val" else self._evaluate(role, "val")).score

    def record(self, path: Path, budgets: DeviceBudgets | None = None, **story: Any) -> Results:
        """Measures the bill, decides the file to ship, writes the results and shows their tables.

        `path` is the JSON file. `story` holds further fields of `Results`, and those of `_data_record`.
        """
        data = {key: story.pop(key) for key in ("labelled", "unlabelled", "synthetic") if key in story}
        image, costs = self._costs()
        results = Results(
            task=self.data.task,
            metric=next(iter(self.scores.values())).metric,
            split=self.split,
            chosen_on=self._chosen_on,
            data=self._data_record(**data),
            latency=LatencyConditions(
                device=str(self.device),
                processor=processor(),
                threads=torch.get_num_threads(),
                input_size=(image.shape[2], image.shape[3]),
            ),
            models={role: self._model_record(role, **costs[role]) for role in self.models},
            **story,
        )
        if {"baseline", "student"} <= self.scores.keys():
            self._add_gains(results)
        files = {
            role: Path(os.path.relpath(model.path, path.parent)).as_posix()
            for role, model in self._files().items()
        }
        bill.settle(results, files, budgets.model_dump(include=set(Budgets.model_fields)) if budgets else {})
        results.write(path.parent, path.name)
        show_results(results)
        return results

    def comparison(self, recipes: list[RecipeRecord], notes: list[str], **data: Any) -> Comparison:
        """The recipes beside this teacher and baseline. `data` are the arguments of `_data_record`."""
        return Comparison(
            task=self.data.task,
            metric=self.scores["baseline"].metric,
            split=self.split,
            data=self._data_record(**data),
            teacher=self._model_record("teacher"),
            baseline=self._model_record("baseline"),
            recipes=recipes,
            notes=notes,
        )

    def _data_record(
        self, labelled: int | None = None, unlabelled: int = 0, synthetic: bool = False
    ) -> DataRecord:
        """`labelled` and `unlabelled` count the training images. By default all of `train` is labelled."""
        splits = {name: len(items) for name, items in self.data.splits.items()}
        return DataRecord(
            name=self.name,
            synthetic=synthetic,
            classes=self.data.classes,
            splits=splits,
            labelled=splits["train"] if labelled is None else labelled,
            unlabelled=unlabelled,
        )

    def _model_record(self, role: str, **costs: Any) -> ModelRecord:
        scores, teacher = self.scores[role], self.scores.get("teacher")
        answers = scores.details.get("predictions")
        return ModelRecord(
            score=scores.score,
            architecture=self.models[role].card.architecture,
            agreement=agreement(answers, teacher.details["predictions"]) if answers and teacher else None,
            per_class=scores.per_class,
            details={key: value for key, value in scores.details.items() if key not in _PER_IMAGE_DETAILS},
            **self._facts[role],
            **costs,
        )

    def _evaluate(self, role: str, split: str, by_region: bool = False) -> Scores:
        task = copy.copy(self.task)
        if by_region and task.dense:
            task.scorer = RegionScorer
        with full_precision(self.models[role]):
            scores = evaluate(task, self.predictors[role], self.data.splits[split], f"Scoring the {role}")
        self._held_out[split] = scores.labels
        return scores

    def _files(self) -> dict[str, OnnxModel]:
        return {role: model for role, model in self.models.items() if isinstance(model, OnnxModel)}

    def _costs(self) -> tuple[Tensor, dict[str, dict[str, Any]]]:
        """The input that was timed, and each role's costs."""
        files = self._files()
        last = list((files or self.models).values())[-1]
        networks = {role: model for role, model in self.models.items() if isinstance(model, Model)}
        image = self.task.example(self.items[0], last.card)
        # A file may take fewer bands, and only one size.
        fitted = last.fitted(image) if isinstance(last, OnnxModel) else image
        image = resize(image, fitted.shape[2:])
        costs = dict(zip(networks, model_costs(list(networks.values()), image), strict=True))
        if files:
            # A file computes what its network does, whatever the exporter has folded away.
            source = costs[list(networks)[-1]] if networks else {}
            same = {key: source.get(key) for key in ("params", "macs")}
            measured = file_costs([model.path for model in files.values()], fitted)
            costs |= {role: same | figures for role, figures in zip(files, measured, strict=True)}
        return image, costs

    def _add_gains(self, results: Results) -> None:
        baseline, student = self.scores["baseline"], self.scores["student"]
        trained_on = Counter(self.data.class_counts)
        for labels in self._held_out.values():
            trained_on.subtract(labels)
        results.gain, results.seed_gain = gain_between(baseline, student), gain_over_seeds(results.seeds)
        results.parts = gains_by_part(baseline, student, trained_on)
        results.gap_closed = verdict.gap_closed(results)
