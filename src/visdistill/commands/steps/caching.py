"""Choosing how the teacher's outputs are kept."""

import math
from collections.abc import Iterator
from dataclasses import replace

from visdistill.commands.steps.job import Job
from visdistill.config.settings import DistillSettings
from visdistill.distillation.cache.packing import TopLogits
from visdistill.distillation.cache.store import Store
from visdistill.distillation.cache.views import ViewsCache
from visdistill.distillation.cache.warp import WarpCache
from visdistill.distillation.distiller import Distiller
from visdistill.errors import UserError
from visdistill.fingerprints import digest
from visdistill.models.ensemble import members_of
from visdistill.models.folder import weights_fingerprint
from visdistill.models.guided import GUIDE_FEATURES
from visdistill.models.model import Model
from visdistill.reporting.wording import file_size
from visdistill.training.batches import Batches


def with_teacher(
    job: Job[DistillSettings], batches: Batches, distiller: Distiller, teacher: Model
) -> Batches:
    """The batches with the cache that was asked for, or the fastest valid one that fits the disk, or none."""
    asked = job.settings.cache
    identity = digest(
        *map(weights_fingerprint, members_of(teacher)),
        teacher.autocast_dtype,
        job.settings.teacher_flip,
        job.settings.teacher_scales,
        job.data.bands,
        job.data.nodata,
    )
    store = Store(
        job.settings.cache_dir or job.out / "cache", identity, distiller.needed, TopLogits.suiting(distiller)
    )
    for cached in _offers(job, batches, distiller, store) if asked != "off" else ():
        assert cached.cache is not None
        if cached.cache.bytes <= store.room():
            return cached
        if asked != "auto":
            raise UserError(
                f"The `{asked}` cache needs {file_size(cached.cache.bytes)}, more than half of the free "
                f"disk at {store.folder.parent}. Use another --cache-dir, fewer --views, or --cache off."
            )
    return replace(batches, live_teacher=True)


def _offers(
    job: Job[DistillSettings], batches: Batches, distiller: Distiller, store: Store
) -> Iterator[Batches]:
    settings, steps = job.settings, job.steps(job.settings.epochs)
    # A CNN's features do not follow a flip or a zoom as logits do, and take gigabytes: only on request.
    unasked = settings.cache == "auto" and not settings.views
    if unasked and not set(distiller.needed) <= {"logits", GUIDE_FEATURES}:
        return
    example = distiller.teach(batches.view(0).images.to(job.device))
    warpable = job.task.dense and distiller.warpable and not settings.augmentation.degrade
    if settings.cache == "warp" and not warpable:
        raise UserError(
            "--cache warp is for a segmenter's logits and feature maps, without attention terms or "
            "`degrade`. Use --cache views, off or auto."
        )
    if warpable and (unasked or settings.cache == "warp"):
        yield replace(batches, cache=WarpCache(store, batches.pool, batches.size, example))

    # Fewer views than one for each image, labelled or not, would hide images from the student.
    extra_rows = batches.extra_rows * job.parts
    unlabelled_pass = math.ceil(len(job.unlabelled) / extra_rows) if extra_rows else 0
    wanted = job.steps(settings.views or settings.epochs / job.task.epochs_a_view)
    views = min(max(wanted, job.steps(1), unlabelled_pass), steps)
    if settings.cache == "views" or views < steps:
        repeating = replace(batches, repeated=views * job.parts)
        yield replace(repeating, cache=ViewsCache(store, repeating.view, views * job.parts, example))
