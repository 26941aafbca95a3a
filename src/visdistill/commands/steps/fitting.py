"""Training one model into its folder, once."""

import json
import math
import time
from pathlib import Path
from typing import Any

from torch import nn

from visdistill.commands.steps.building import predictor_for
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson
from visdistill.config.settings import Training
from visdistill.console import say, warn
from visdistill.data.views.batch import Batch
from visdistill.distillation import health
from visdistill.errors import UserError
from visdistill.files import write_json
from visdistill.models.checkpoints import load_weights, read_checkpoint
from visdistill.models.folder import WEIGHTS_FILE
from visdistill.models.model import Model
from visdistill.training import checkpoint
from visdistill.training.evaluation import evaluate, spread
from visdistill.training.loop import Trainer, inputs
from visdistill.training.optimiser import Optimisation

FINISHED = "training.json"
_CURVE_POINTS = 4
_CURVE_IMAGES = (8, 200)
_IMAGES_TRAINED_A_CURVE_IMAGE = 100
_EPOCHS_BETWEEN_HEALTH_CHECKS = 5
_MOST_HEALTH_CHECKS = 10


def is_finished(folder: Path) -> bool:
    return (folder / FINISHED).exists() and (folder / WEIGHTS_FILE).exists()


def fit(job: Job[Training], lesson: Lesson, folder: Path, label: str) -> float:
    """Leaves `lesson.model` trained, and returns the seconds that took, filling the cache included."""
    settings = job.settings
    if is_finished(folder):
        say(f"{label}: already trained in {folder}.")
        load_weights(lesson.model.net, read_checkpoint(folder / WEIGHTS_FILE), folder)
    else:
        started = time.monotonic()
        if lesson.cache:
            lesson.cache.fill(lesson.teach)
        filling = time.monotonic() - started
        seconds = trainer_for(job, lesson).fit(
            lesson.batches,
            folder,
            label=label,
            workers=job.workers,
            checkpoint_seconds=settings.checkpoint_seconds,
            review=_Review(job, lesson, label),
        )
        write_json(
            folder / FINISHED, {"steps": lesson.steps, "seconds": filling + seconds, "cache_seconds": filling}
        )
        (folder / checkpoint.FILE_NAME).unlink()
    lesson.batches.pool.release()
    lesson.model.eval()
    return json.loads((folder / FINISHED).read_bytes())["seconds"]


def trainer_for(job: Job[Training], lesson: Lesson) -> Trainer:
    settings = job.settings
    if settings.activation_checkpointing:
        lesson.model.set_activation_checkpointing()
    optimisation = Optimisation(
        lesson.steps,
        settings.optimizer,
        settings.learning_rate,
        _encoder_rate(settings, lesson.model),
        settings.weight_decay,
        settings.clip,
    )
    return Trainer(lesson.model, lesson.distiller, optimisation)


def _encoder_rate(settings: Training, model: Model) -> float:
    encoder = set(model.encoder_parameters())
    layer_norms = (layer for layer in model.modules() if isinstance(layer, nn.LayerNorm))
    is_transformer = any(layer.weight in encoder for layer in layer_norms)
    return settings.transformer_learning_rate if is_transformer else settings.encoder_learning_rate


class _Review:
    """Scores and health checks along the way. They never choose a checkpoint."""

    def __init__(self, job: Job[Any], lesson: Lesson, label: str) -> None:
        self.job, self.lesson, self.label = job, lesson, label
        self.score: float | None = None
        self.said: set[str] = set()
        # A short run must not spend its time on its curve.
        affordable = lesson.steps * lesson.batches.rows // _IMAGES_TRAINED_A_CURVE_IMAGE
        self.items = spread(job.data.splits["val"], min(max(affordable, _CURVE_IMAGES[0]), _CURVE_IMAGES[1]))
        self.steps_a_check = max(job.steps(_EPOCHS_BETWEEN_HEALTH_CHECKS), lesson.steps / _MOST_HEALTH_CHECKS)

    def __call__(self, before: int, line: dict[str, Any], batch: Batch) -> float | None:
        done, steps = line["step"], self.lesson.steps
        if self.lesson.distiller.terms and math.ceil(before / self.steps_a_check) < math.ceil(
            done / self.steps_a_check
        ):
            self._check_health(line, batch)
        if before * _CURVE_POINTS // steps == done * _CURVE_POINTS // steps:
            return None
        model = self.lesson.model
        modes = {module: module.training for module in model.modules()}
        scores = evaluate(self.job.task, predictor_for(model.eval()), self.items)
        for module, training in modes.items():
            module.training = training
        say(
            f"{self.label}: step {done} of {steps}, {scores.metric} {scores.score:.1f} on "
            f"{len(self.items)} images"
        )
        self.score = scores.score
        return scores.score

    def _check_health(self, line: dict[str, Any], batch: Batch) -> None:
        recipe = self.job.settings.recipe
        findings = health.check(self.lesson.distiller, **inputs(batch.to(self.job.device)))
        if recipe.health:
            findings += health.check_thresholds(
                self.lesson.distiller, recipe.health, line["terms"], line["epoch"], self.score
            )
        if findings and recipe.health_stops:
            raise UserError("\n".join(findings))
        for finding in findings:
            if finding not in self.said:
                warn(finding)
        self.said.update(findings)
