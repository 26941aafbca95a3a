"""Distilling from a teacher that is already trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visdistill import ranks
from visdistill.commands.steps import diagnosis, teachers
from visdistill.commands.steps.building import build
from visdistill.commands.steps.claim import claimed
from visdistill.commands.steps.estimate import Pace, announce, describe
from visdistill.commands.steps.evidence import Evidence
from visdistill.commands.steps.fitting import fit, is_finished
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import distillation
from visdistill.commands.steps.opening import Data
from visdistill.commands.steps.planning import image_counts, plan
from visdistill.config.settings import DistillSettings
from visdistill.models.folder import WEIGHTS_FILE
from visdistill.reporting.records import Results


def distill(
    data: Data,
    out: str | Path,
    *,
    config: str | Path | None = None,
    trust: Sequence[str] = (),
    **options: Any,
) -> Results:
    """Trains a student under `teacher`, and leaves its model folder at `out`.

    `options` are the fields of `DistillSettings`. Called again, it continues where it stopped.
    """
    with claimed(out):
        return _distill(plan(DistillSettings, data, Path(out), config, trust, options))


def _distill(job: Job[DistillSettings]) -> Results:
    teacher = teachers.as_given(job)
    teachers.require_knowledge(job, teacher)
    lesson = distillation(job, build(job, "student"), teacher)
    lines = [
        describe("Teacher", teacher, None),
        describe("Student", lesson.model, lesson.steps),
        *lesson.describe(),
    ]
    announce(job, lines, 0 if is_finished(job.out) else Pace(job, lesson.model).training(lesson))
    job.freeze(cache=lesson.cache_mode)
    evidence = Evidence(job.data, job.name, job.device)
    findings = diagnosis.of_plan(lesson, teacher) + diagnosis.of_teacher(
        job, evidence.score("teacher", teacher)
    )
    seconds = fit(job, lesson, job.out, "Student")
    evidence.score("student", lesson.model, job.out / WEIGHTS_FILE, seconds)
    findings += diagnosis.of_student(job, job.out, evidence.predictors, evidence.scores)
    story: dict[str, Any] = {
        "recipe": job.settings.recipe.name,
        "distillation": lesson.describe(),
        "student_only": lesson.student_only,
        "gradient_shares": diagnosis.gradient_shares(job.out),
        "diagnosis": findings,
        "notes": teachers.caveats(job, teacher),
    }
    return ranks.on_main(lambda: evidence.record(job.out / Results.file_name, **image_counts(job), **story))
