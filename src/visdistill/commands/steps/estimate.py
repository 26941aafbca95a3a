"""Telling the plan, and how long it should take."""

import copy
import timeit
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from visdistill import ranks
from visdistill.commands.steps.fitting import trainer_for
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson, supervised
from visdistill.console import say
from visdistill.distillation.layers.taps import evaluating
from visdistill.models.model import Model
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

    @cached_property
    def a_step(self) -> float:
        def timed() -> float:
            trial = supervised(self.job, copy.deepcopy(self.model).train(), 1)
            trainer, batch = trainer_for(self.job, trial), trial.batches[0]
            return _seconds(lambda: trainer.step(batch, 0).loss.item())

        return ranks.on_main(timed)

    @cached_property
    def an_answer(self) -> float:
        """Seconds to score one image, with all processes at work."""
        image = self.job.task.example(self.job.data.splits["val"][0], self.model.card)
        with evaluating(self.model), torch.no_grad():
            return _seconds(lambda: self.model(image)[0].cpu()) / ranks.launched()

    def training(self, lesson: Lesson) -> float:
        """Seconds for the lesson's steps, with its teacher's work."""
        batches = lesson.batches
        parts = lesson.steps * self.job.settings.accumulate * (1 + batches.extra_rows / batches.rows)
        if not lesson.distiller.needed:
            return self.a_step * parts
        images = batches.view(0).images[: batches.rows]
        a_batch = _seconds(lambda: [signal.cpu() for signal in lesson.teach(images).values()])
        taught = lesson.cache.views / batches.rows / ranks.launched() if lesson.cache else parts
        return self.a_step * parts + a_batch * taught


def _seconds(work: Callable[[], object]) -> float:
    def timed() -> float:
        with keeping_freed_memory():
            # The first calls also prepare kernels and touch new memory.
            return min(timeit.repeat(work, number=1, repeat=3))

    return ranks.on_main(timed)
