"""Putting a student, a teacher, a recipe and a cache together."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from visdistill.commands.steps.caching import with_teacher
from visdistill.commands.steps.job import Job
from visdistill.config.settings import DistillSettings, Training
from visdistill.data.views.pool import Pool
from visdistill.distillation.averaged_teacher import AveragedTeacher
from visdistill.distillation.distiller import Distiller
from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.teacher import FrozenTeacher
from visdistill.distillation.terms import build_term
from visdistill.errors import UserError
from visdistill.models.detection import Detector, inherit
from visdistill.models.ensemble import Ensemble, members_of
from visdistill.models.folding import fold_batch_norm
from visdistill.models.guided import GUIDE_FEATURES
from visdistill.models.model import Model
from visdistill.reporting.wording import file_size
from visdistill.structures import IGNORE, Signals
from visdistill.training.batches import Batches, Cache

_POOL_BYTES = 4 * 2**30


@dataclass
class Lesson:
    """All that one model's training needs."""

    model: Model
    distiller: Distiller
    batches: Batches
    steps: int
    student_only: list[str] = field(default_factory=list)

    @property
    def cache(self) -> Cache | None:
        return self.batches.cache

    @property
    def cache_mode(self) -> str:
        return self.cache.mode if self.cache else "off"

    @property
    def reads_only_guide(self) -> bool:
        """Then no fine-tuning of the teacher changes what the student learns."""
        return set(self.distiller.needed) == {GUIDE_FEATURES}

    def teach(self, images: Tensor) -> Signals:
        return self.distiller.teach(images.to(self.model.mean.device))

    def fill_cache(self, workers: int) -> None:
        """Also frees the folded teacher, on a GPU too: from now on only its layers' names are read."""
        if self.cache and self.distiller.teacher:
            self.cache.fill(self.teach, workers)
            self.distiller.teacher = FrozenTeacher(nn.Identity(), self.distiller.teacher.layers)

    def describe(self) -> list[str]:
        teacher = f"`{self.cache_mode}` cache of {file_size(self.cache.bytes)}" if self.cache else "live"
        return [*self.distiller.describe(), f"Teacher: {teacher}"]


def supervised(job: Job[Training], model: Model, epochs: float) -> Lesson:
    batches, steps = _batches(job, model, with_unlabelled=False), job.steps(epochs)
    example = batches.view(0).images[:2].to(job.device)
    distiller = Distiller(
        model, None, [], example, criterion=partial(job.task.loss, model), total_steps=steps
    )
    return Lesson(model, distiller, batches, steps)


def distillation(job: Job[DistillSettings], student: Model, teacher: Model) -> Lesson:
    settings, recipe = job.settings, job.settings.recipe
    if job.task.name not in recipe.tasks:
        raise UserError(f"Recipe {recipe.name} is for {' and '.join(recipe.tasks)}, not {job.task.name}.")
    batches, steps = _batches(job, student, with_unlabelled=True), job.steps(settings.epochs)
    subset = teacher.card.subset
    class_map = ([[job.data.classes.index(name)] for name in subset], [*subset.values()]) if subset else None
    distiller = Distiller(
        student,
        members_of(teacher)[0],
        [build_term(_with_band_index(term, job.data.bands), job.trust) for term in recipe.terms],
        batches.view(0).images[:2].to(job.device),
        criterion=partial(job.task.loss, student),
        task_weight=recipe.task_weight,
        class_map=class_map,
        total_steps=steps,
        loss_aware=recipe.loss_aware,
        watch_gradients=True,
        ignore_index=IGNORE,
    )
    if not distiller.terms:
        return supervised(job, student, settings.epochs)

    lesson = Lesson(student, distiller, batches, steps)
    if recipe.pseudo_samples and not job.unlabelled and not job.task.blends:
        raise UserError(f"Recipe {recipe.name} has `pseudo_samples`, which are for classification.")
    if (job.unlabelled or recipe.pseudo_samples) and (
        rows := math.ceil(recipe.unlabelled_ratio * batches.rows)
    ):
        lesson.batches = replace(batches, extra_rows=rows)
        lesson.student_only.append(
            f"{len(job.unlabelled):,} unlabelled images" if job.unlabelled else "blended images"
        )
    if (
        recipe.inherit
        and isinstance(student, Detector)
        and isinstance(teacher, Detector)
        and (parts := inherit(student, teacher))
    ):
        lesson.student_only.append(f"the teacher's weights for {', '.join(parts)}")
    if distiller.teacher:
        distiller.teacher = _folded(settings, teacher, distiller.teacher.layers)
        lesson.batches = with_teacher(job, lesson.batches, distiller, teacher)
    return lesson


def _folded(settings: DistillSettings, teacher: Model, layers: list[Layer]) -> FrozenTeacher:
    members = [fold_batch_norm(member, {layer.source for layer in layers}) for member in members_of(teacher)]
    if not settings.averages_answers:
        return FrozenTeacher(members[0], layers)
    return AveragedTeacher(Ensemble(members, settings.teacher_flip, settings.teacher_scales), layers)


def _with_band_index(term: dict[str, Any], bands: list[str]) -> dict[str, Any]:
    """A recipe names a band; a term finds it by position."""
    if not isinstance(band := term.get("band"), str):
        return term
    if band not in bands:
        raise UserError(
            f"The `{term.get('loss')}` term needs the band {band}, but the images hold {', '.join(bands)}."
        )
    return term | {"band": bands.index(band)}


def _batches(job: Job[Training], model: Model, with_unlabelled: bool) -> Batches:
    settings = job.settings
    size = settings.size if job.task.dense else model.card.input_size
    pool = Pool(
        job.labelled + job.unlabelled if with_unlabelled else job.labelled,
        partial(job.task.working_size, view=size, max_side=settings.max_side),
        _POOL_BYTES,
        max(1, job.workers),
    )
    return Batches(
        task=job.task,
        pool=pool,
        labelled=len(job.labelled),
        classes=len(job.data.classes),
        fill=job.data.mean,
        eight_bit=job.data.eight_bit,
        size=size,
        rows=settings.batch_size // job.parts,
        augmentation=settings.augmentation,
        seed=settings.seed,
    )
