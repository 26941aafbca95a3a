"""Telling the plan, and how long it should take."""

import copy
import timeit
from collections.abc import Callable
from typing import Any

import torch

from visdistill.commands.steps.fitting import trainer_for
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson, supervised
from visdistill.console import say
from visdistill.models.model import Model


def describe(label: str, model: Model, steps: int | None) -> str:
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    length = "used as it is" if steps is None else f"{steps:,} steps"
    precision = str(model.autocast_dtype or torch.float32).removeprefix("torch.")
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
    say(f"  Estimated training time: {duration}")


def training_seconds(job: Job[Any], lesson: Lesson) -> float:
    """From timed steps of a copy, so that nothing that will be trained is touched."""
    trial = supervised(job, copy.deepcopy(lesson.model).train(), 1)
    trainer, batch = trainer_for(job, trial), trial.batches[0]
    rows = 1 + lesson.batches.extra_rows / lesson.batches.rows
    seconds = _seconds(lambda: trainer.step(batch, 0).loss.item()) * lesson.steps * rows
    if lesson.distiller.needed:
        taught = lesson.cache.views if lesson.cache else lesson.steps * lesson.batches.rows * rows
        a_batch = _seconds(lambda: [signal.cpu() for signal in lesson.teach(batch.images).values()])
        seconds += a_batch * taught / lesson.batches.rows
    return seconds


def _seconds(work: Callable[[], object]) -> float:
    # The first calls also prepare kernels and touch new memory.
    return min(timeit.repeat(work, number=1, repeat=3))
