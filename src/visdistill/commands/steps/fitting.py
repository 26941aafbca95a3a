"""Training one model into its folder, once."""

import json
import multiprocessing
import time
from contextlib import nullcontext
from pathlib import Path

from torch import nn

from visdistill import ranks
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import Lesson
from visdistill.commands.steps.review import Review
from visdistill.config.settings import Training
from visdistill.console import say
from visdistill.files import write_json
from visdistill.models.checkpoints import load_weights, read_checkpoint
from visdistill.models.coco_resnet import COCO_RESNET
from visdistill.models.folder import WEIGHTS_FILE
from visdistill.models.model import Model
from visdistill.training import checkpoint
from visdistill.training.loop import Trainer
from visdistill.training.memory import keeping_freed_memory
from visdistill.training.optimiser import Optimisation

FINISHED = "training.json"


def is_finished(folder: Path) -> bool:
    return (folder / FINISHED).exists() and (folder / WEIGHTS_FILE).exists()


def fit(job: Job[Training], lesson: Lesson, folder: Path, label: str) -> float:
    """Leaves `lesson.model` trained, and returns the seconds that took, filling the cache included."""
    if ranks.on_main(lambda: is_finished(folder)):
        say(f"{label}: already trained in {folder}.")
        load_weights(lesson.model.net, read_checkpoint(folder / WEIGHTS_FILE), folder)
    else:
        record = _train(job, lesson, folder, label)
        ranks.on_main(lambda: write_json(folder / FINISHED, record))
    ranks.on_main(lambda: (folder / checkpoint.FILE_NAME).unlink(missing_ok=True))
    lesson.batches.pool.release()
    lesson.model.eval()
    return ranks.on_main(lambda: json.loads((folder / FINISHED).read_bytes())["seconds"])


def _train(job: Job[Training], lesson: Lesson, folder: Path, label: str) -> dict[str, float]:
    keeping = keeping_freed_memory if job.device.type == "cpu" else nullcontext
    started = time.monotonic()
    if job.workers and multiprocessing.get_start_method() == "fork":
        lesson.batches.pool.preload(job.workers)
    # A block of its own, whose end hands the teacher's memory back.
    with keeping():
        lesson.fill_cache(job.workers)
    filling = time.monotonic() - started
    with keeping():
        log = trainer_for(job, lesson).fit(
            lesson.batches,
            folder,
            label=label,
            workers=job.workers,
            checkpoint_seconds=job.settings.checkpoint_seconds,
            review=Review(job, lesson, label),
        )
    return {
        "steps": lesson.steps,
        "seconds": filling + log.seconds,
        "cache_seconds": filling,
        "data_wait_share": log.waited / log.seconds if log.seconds else 0.0,
    }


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
        job.parts,
    )
    return Trainer(lesson.model, lesson.distiller, optimisation)


def _encoder_rate(settings: Training, model: Model) -> float:
    encoder = set(model.encoder_parameters())
    layer_norms = (layer for layer in model.modules() if isinstance(layer, nn.LayerNorm))
    delicate = model.card.architecture.endswith(COCO_RESNET) or any(n.weight in encoder for n in layer_norms)
    return settings.delicate_learning_rate if delicate else settings.encoder_learning_rate
