"""Scores and health checks along the way. They never choose a checkpoint."""

import math
from typing import Any

from visdistill import ranks
from visdistill.commands.steps.building import predictor_for
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson
from visdistill.console import say, warn
from visdistill.data.views.batch import Batch
from visdistill.distillation import health
from visdistill.distillation.layers.taps import evaluating
from visdistill.errors import UserError
from visdistill.reporting.wording import metric_name
from visdistill.training.evaluation import evaluate, spread
from visdistill.training.loop import inputs

_CURVE_POINTS = 4
_CURVE_IMAGES = (8, 200)
_IMAGES_TRAINED_A_CURVE_IMAGE = 100
_EPOCHS_BETWEEN_HEALTH_CHECKS = 5
_MOST_HEALTH_CHECKS = 10
_SETTLING_SHARE, _SETTLING_STEPS = 0.1, 10
"""Until both have passed, new heads and adapters make the gradients' balance meaningless."""


class Review:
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
        due = math.ceil(before / self.steps_a_check) < math.ceil(done / self.steps_a_check)
        if due and self.lesson.distiller.terms:
            self._check_health(line, batch)
        if before * _CURVE_POINTS // steps == done * _CURVE_POINTS // steps:
            return None
        model = self.lesson.model
        with evaluating(model):
            scores = evaluate(self.job.task, predictor_for(model), self.items)
        say(
            f"{self.label}: step {done} of {steps}, {metric_name(scores.metric)} {scores.score:.1f} on "
            f"{len(self.items)} val images"
        )
        self.score = scores.score
        return scores.score

    def _check_health(self, line: dict[str, Any], batch: Batch) -> None:
        recipe = self.job.settings.recipe
        # One verdict for all processes, which must stop together if it says so.
        own = inputs(batch.to(self.job.device))
        findings = ranks.on_main(lambda: health.check(self.lesson.distiller, **own))
        if line["step"] >= max(self.lesson.steps * _SETTLING_SHARE, _SETTLING_STEPS):
            findings += health.check_shares(self.lesson.distiller)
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
        if findings:
            line["findings"] = findings
