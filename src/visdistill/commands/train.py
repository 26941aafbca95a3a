"""Training on labels alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visdistill import ranks
from visdistill.commands.steps.building import build
from visdistill.commands.steps.claim import claimed
from visdistill.commands.steps.estimate import Pace, announce, describe
from visdistill.commands.steps.evidence import Evidence
from visdistill.commands.steps.fitting import fit, is_finished
from visdistill.commands.steps.lesson import supervised
from visdistill.commands.steps.opening import Data
from visdistill.commands.steps.planning import image_counts, plan
from visdistill.config.settings import TrainSettings
from visdistill.models.folder import WEIGHTS_FILE
from visdistill.reporting.records import Results


def train(
    data: Data,
    out: str | Path,
    *,
    config: str | Path | None = None,
    trust: Sequence[str] = (),
    **options: Any,
) -> Results:
    """Trains a teacher or a baseline, and leaves its model folder at `out`.

    `options` are the fields of `TrainSettings`. Called again, it continues where it stopped.
    """
    with claimed(out):
        job = plan(TrainSettings, data, Path(out), config, trust, options)
        lesson = supervised(job, build(job, "model"), job.settings.epochs)
        announce(
            job,
            [describe("Model", lesson.model, lesson.steps)],
            0 if is_finished(job.out) else Pace(job, lesson.model).training(lesson),
        )
        job.freeze()
        seconds = fit(job, lesson, job.out, "Training")
        evidence = Evidence(job.data, job.name, job.device)
        evidence.score("baseline", lesson.model, job.out / WEIGHTS_FILE, seconds)
        return ranks.on_main(lambda: evidence.record(job.out / Results.file_name, **image_counts(job)))
