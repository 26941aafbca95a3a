"""Measuring a run's models, and recording the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from visdistill.commands.steps.building import predictor_for
from visdistill.commands.steps.job import Job
from visdistill.console import table
from visdistill.deploy.latency import latency_ms
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.metrics.classification import agreement
from visdistill.models.model import Model
from visdistill.reporting.records import DataRecord, LatencyConditions, ModelRecord, Results
from visdistill.structures import Scores
from visdistill.tasks.task import Predictor
from visdistill.training.evaluation import evaluate, scored_split

_PER_IMAGE_DETAILS = ("predictions", "worst")


class Evidence:
    """Every model is scored on the same images, in full precision, and timed on the same input."""

    def __init__(self, job: Job[Any]) -> None:
        self.job = job
        self.split = scored_split(job.data)
        self.items = job.data.splits[self.split]
        self.models: dict[str, Model | OnnxModel] = {}
        self.predictors: dict[str, Predictor] = {}
        self.scores: dict[str, Scores] = {}
        self._facts: dict[str, dict[str, Any]] = {}

    def score(
        self, role: str, model: Model | OnnxModel, file: Path | None = None, seconds: float | None = None
    ) -> Scores:
        self.models[role], self.predictors[role] = model, predictor_for(model, self.job.data)
        with full_precision(model):
            self.scores[role] = evaluate(
                self.job.task, self.predictors[role], self.items, f"Scoring the {role}"
            )
        self._facts[role] = {
            "architecture": model.card.architecture,
            "params": sum(weight.numel() for weight in model.parameters())
            if isinstance(model, Model)
            else None,
            "bytes": file and file.stat().st_size,
            "train_seconds": seconds,
        }
        return self.scores[role]

    def better(self, *roles: str) -> str:
        """The first of the best on `val`, so that a test split chooses nothing."""

        def on_val(role: str) -> float:
            if self.split == "val":
                return self.scores[role].score
            return evaluate(self.job.task, self.predictors[role], self.job.data.splits["val"]).score

        return max(roles, key=on_val)

    def record(self, **story: Any) -> Results:
        """Times the models, writes results.json and shows its figures."""
        job, data = self.job, self.job.data
        image = job.task.example(self.items[0], list(self.models.values())[-1].card)
        results = Results(
            task=data.task,
            metric=next(iter(self.scores.values())).metric,
            split=self.split,
            data=DataRecord(
                name=job.name,
                synthetic=job.synthetic,
                classes=data.classes,
                splits={name: len(items) for name, items in data.splits.items()},
                labelled=len(job.labelled),
                unlabelled=len(job.unlabelled),
            ),
            latency=LatencyConditions(
                device=str(job.device),
                threads=torch.get_num_threads(),
                input_size=(image.shape[2], image.shape[3]),
            ),
            models={role: self._model_record(role, image) for role in self.models},
            **story,
        )
        results.write(job.out)
        rows = [
            (role, f"{m.score:.1f}", f"{m.params / 1e6:.2f}" if m.params else "", f"{m.latency_ms:.1f}")
            for role, m in results.models.items()
        ]
        table(("model", f"{results.metric} ({self.split})", "M parameters", "ms an image"), rows)
        return results

    def _model_record(self, role: str, image: torch.Tensor) -> ModelRecord:
        model, scores, teacher = self.models[role], self.scores[role], self.scores.get("teacher")
        with full_precision(model):
            median, p95 = latency_ms(model, image.to(self.job.device) if isinstance(model, Model) else image)
        answers = scores.details.get("predictions")
        return ModelRecord(
            score=scores.score,
            latency_ms=median,
            latency_p95_ms=p95,
            agreement=agreement(answers, teacher.details["predictions"]) if answers and teacher else None,
            per_class=scores.per_class,
            details={key: value for key, value in scores.details.items() if key not in _PER_IMAGE_DETAILS},
            **self._facts[role],
        )


@contextmanager
def full_precision(model: Model | OnnxModel) -> Iterator[None]:
    if not isinstance(model, Model):
        yield
        return
    trained_in, model.autocast_dtype = model.autocast_dtype, None
    try:
        yield
    finally:
        model.autocast_dtype = trained_in
