"""Telling the plan, and how long it should take."""

import copy
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from visdistill import ranks
from visdistill.commands.steps.fitting import trainer_for
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson, supervised
from visdistill.console import say
from visdistill.distillation.layers.taps import evaluating
from visdistill.distillation.terms.custom import Custom
from visdistill.models.model import Model
from visdistill.structures import Signals
from visdistill.training.memory import keeping_freed_memory


def describe(label: str, model: Model, steps: int | None) -> str:
    length = "used as it is" if steps is None else f"{steps:,} steps"
    precision = str(model.autocast_dtype or torch.float32).removeprefix("torch.")
    millions = model.parameter_count / 1e6
    return f"{label}: {model.card.architecture}, {millions:.2f} M parameters, {precision}, {length}"


def announce(job: Job[Any], lines: list[str], seconds: float) -> None:
    data, settings = job.data, job.settings
    say(f"Plan for {job.name}: {data.task}, {len(data.classes)} classes, bands {', '.join(data.bands)}")
    say(
        f"  Images: {len(job.labelled):,} labelled, {len(job.unlabelled):,} unlabelled, "
        f"{len(data.splits['val']):,} to validate"
    )
    say(
        f"  Batches of {settings.batch_size} at {settings.size[0]}x{settings.size[1]} on {job.device}, "
        f"seed {settings.seed}"
    )
    for line in lines:
        say(f"  {line}")
    duration = f"{seconds / 60:.0f} minutes" if seconds > 90 else f"{seconds:.0f} seconds"
    say(f"  Estimated time: {duration}")


class Pace:
    """What a model takes for a step and for an answer, timed without changing it."""

    def __init__(self, job: Job[Any], model: Model) -> None:
        self.job, self.model = job, model
        self._timings: dict[tuple[Any, ...], tuple[float, float, float]] = {}

    @cached_property
    def an_answer(self) -> float:
        """Seconds to score one image, with all processes at work."""
        image = self.job.task.example(self.job.data.splits["val"][0], self.model.card)
        with evaluating(self.model), torch.no_grad():
            return _seconds(lambda: self.model(image)[0].cpu()) / ranks.launched()

    def training(self, lesson: Lesson) -> float:
        """Seconds for the lesson's steps, with its teacher's work."""
        batches, key = lesson.batches, (*lesson.distiller.describe(), lesson.batches.extra_rows)
        if key not in self._timings:
            self._timings[key] = ranks.on_main(lambda: self._time(lesson))
        loading, learning, teaching = self._timings[key]
        filling = 0.0
        if lesson.cache:
            batches_taught = lesson.cache.views / (batches.rows + batches.extra_rows) / ranks.launched()
            filling, teaching = teaching * batches_taught, 0
        # Workers load while the device computes.
        workers, busy = self.job.workers, learning + teaching
        a_part = max(loading / workers, busy) if workers else loading + busy
        return filling + a_part * lesson.steps * self.job.settings.accumulate

    def _time(self, lesson: Lesson) -> tuple[float, float, float]:
        """Seconds that one batch takes to draw, to learn from, and to teach."""
        batches = replace(lesson.batches, cache=None, live_teacher=False)
        loading, batch = _seconds(lambda: batches[0]), batches[0]
        answer: Signals = {}
        teaching = _seconds(
            lambda: answer.update({k: v.cpu() for k, v in lesson.teach(batch.images).items()})
        )
        batch, trainer = replace(batch, teacher_signals=answer), trainer_for(self.job, self._trial(lesson))
        trainer.distiller.train()
        return loading, _seconds(lambda: trainer.step(batch, 0).loss.item()), teaching

    def _trial(self, lesson: Lesson) -> Lesson:
        """A copy to take steps on. A user's term may keep a file or a hook, so it is left out."""
        if any(_is_users(term) for term in lesson.distiller.terms):
            return supervised(self.job, copy.deepcopy(self.model), 1)
        teacher = lesson.distiller.teacher
        model, distiller = copy.deepcopy((lesson.model, lesson.distiller), {id(teacher): teacher})
        distiller.shares = None  # A run seldom measures them, except in its first steps.
        return replace(lesson, model=model, distiller=distiller)


def _is_users(term: object) -> bool:
    return isinstance(term, Custom) or not type(term).__module__.startswith("visdistill.")


def _seconds(work: Callable[[], object]) -> float:
    def timed() -> float:
        with keeping_freed_memory():
            # The first calls also prepare kernels and touch new memory.
            return min(timeit.repeat(work, number=1, repeat=3))

    return ranks.on_main(timed)
