"""visdistill as a contestant: the very steps of `visdistill distill`, with a clock attached."""

import gc
from dataclasses import replace

from contest.match import Match
from contest.turns import Clock
from visdistill.commands.steps.building import build
from visdistill.commands.steps.fitting import fit
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson, distillation, supervised
from visdistill.models.model import Model
from visdistill.training.evaluation import spread

_BATCHES_IN_A_SAMPLE = 4


def train(match: Match, mode: str, clock: Clock) -> None:
    """`mode` is `alone`, or a setting of `--cache`."""
    job = match.job(mode, cache="off" if mode == "alone" else mode)
    # `distill` holds the teacher to the end, for scoring, so it counts as memory.
    teacher = None if mode == "alone" else build(job, "teacher").eval()
    lesson = _lesson(job, teacher)
    clock.record.steps, clock.record.setting = lesson.steps, _setting(job, lesson)
    views = lesson.cache.views if lesson.cache else 0
    if not match.whole:
        # As after the first epoch. The whole run would hold these images, so they count as memory.
        pool = lesson.batches.pool
        pool.preload(max(1, job.workers))
        if lesson.cache:
            del lesson
            gc.collect()
            job = _sample_of(job)
            lesson = _lesson(job, teacher)
    _attach(clock, lesson, views)
    clock.start(job.workers)
    fit(job, lesson, job.out, mode)


def _lesson(job: Job, teacher: Model | None) -> Lesson:
    student = build(job, "student")
    if teacher is None:
        return supervised(job, student, job.settings.epochs)
    return distillation(job, student, teacher)


def _sample_of(job: Job) -> Job:
    """As many steps on a few of the images, whose cache is soon filled."""
    images = spread(job.labelled, _BATCHES_IN_A_SAMPLE * job.settings.batch_size)
    epochs = job.settings.epochs * len(job.labelled) / len(images)
    return replace(
        job, labelled=images, settings=job.settings.model_copy(update={"epochs": epochs, "views": 1})
    )


def _attach(clock: Clock, lesson: Lesson, views: float) -> None:
    advance = lesson.distiller.advance

    def advance_and_tell() -> None:
        advance()
        clock.stepped()

    lesson.distiller.advance = advance_and_tell
    lesson.distiller.register_forward_pre_hook(lambda *_: clock.fed())
    if cache := lesson.cache:
        fill = cache.fill

        def timed_fill(*arguments: object) -> None:
            started = clock.now()
            fill(*arguments)
            clock.record.filling = (clock.now() - started) * views / cache.views

        cache.fill = timed_fill


def _setting(job: Job, lesson: Lesson) -> str:
    settings = job.settings
    return (
        f"`{settings.teacher}` to `{settings.student}`, batches of {settings.batch_size} at "
        f"{settings.size[0]}×{settings.size[1]}, {len(job.labelled):,} images, {lesson.steps:,} steps, loss "
        f"{' + '.join(['task', *lesson.distiller.named_terms])}"
    )
