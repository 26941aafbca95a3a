"""The main job: teacher, baseline, student, export and report."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from visdistill.commands.export import export_checked
from visdistill.commands.steps import teachers
from visdistill.commands.steps.building import build
from visdistill.commands.steps.estimate import announce, describe, training_seconds
from visdistill.commands.steps.evidence import Evidence
from visdistill.commands.steps.fitting import fit, is_finished
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.lesson import distillation, supervised
from visdistill.commands.steps.opening import Data
from visdistill.commands.steps.pictures import galleries
from visdistill.commands.steps.planning import plan
from visdistill.config.settings import RunSettings
from visdistill.console import say
from visdistill.data.catalog import Item
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.errors import UserError
from visdistill.models.folder import WEIGHTS_FILE, save_model
from visdistill.reporting.page import write_report
from visdistill.reporting.records import Results
from visdistill.reporting.verdict import verdict


def run(
    data: Data,
    out: str | Path,
    *,
    config: str | Path | None = None,
    trust: Sequence[str] = (),
    **options: Any,
) -> Results:
    """Fine-tunes a teacher, trains a baseline, distils a student, exports the better one and reports.

    `options` are the fields of `RunSettings`. Called again, it continues where it stopped.
    """
    return carry_out(plan(RunSettings, data, Path(out), config, trust, options))


def carry_out(job: Job[RunSettings], teacher_labels: list[Item] | None = None) -> Results:
    """`teacher_labels` are the images that the teacher is fine-tuned on, if not the student's."""
    settings, out = job.settings, job.out
    teacher = teachers.as_given(job)
    tuning = None
    if not teachers.fits(job, teacher):
        teacher = build(job, "teacher")
        tuning_job = replace(job, labelled=teacher_labels or job.labelled)
        tuning = supervised(tuning_job, teacher, settings.teacher_epochs)
    start = build(job, "student")
    baseline = supervised(job, copy.deepcopy(start), settings.epochs)
    # Built now, so that a recipe which does not suit these models fails before any training.
    preview = distillation(job, copy.deepcopy(start), copy.deepcopy(teacher))
    lessons = {"teacher": tuning, "baseline": baseline, "student": preview}
    announce(
        job,
        [
            describe("Teacher", teacher, tuning.steps if tuning else None),
            describe("Baseline and student", start, baseline.steps),
            *preview.describe(),
        ],
        sum(
            training_seconds(job, lesson)
            for role, lesson in lessons.items()
            if lesson and not is_finished(out / role)
        ),
    )
    job.freeze(cache=preview.cache_mode)
    del lessons, preview

    evidence = Evidence(job)
    if not tuning:
        save_model(teacher, out / "teacher")
    seconds = fit(job, tuning, out / "teacher", "Teacher") if tuning else 0
    evidence.score("teacher", teacher, out / "teacher" / WEIGHTS_FILE, seconds)
    seconds = fit(job, baseline, out / "baseline", "Baseline")
    evidence.score("baseline", baseline.model, out / "baseline" / WEIGHTS_FILE, seconds)
    notes = teachers.doubts(job, evidence.scores["teacher"], evidence.scores["baseline"])
    if teacher_labels:
        notes.append(
            f"The teacher learned from {len(teacher_labels):,} labelled images. The baseline and the student "
            f"had the labels of {len(job.labelled):,}; for the others the student had the teacher's answers."
        )
    student = distillation(job, start, teacher)
    seconds = fit(job, student, out / "student", "Student")
    evidence.score("student", student.model, out / "student" / WEIGHTS_FILE, seconds)

    exported: str | None = evidence.better("student", "baseline")
    failure = None
    try:
        file = export_checked(
            (student if exported == "student" else baseline).model, job.data, out / "export"
        )
        evidence.score("onnx", OnnxModel(file, job.data.bands), file)
    except UserError as error:  # The models and their evidence are worth having without the file.
        exported, failure = None, error
    results = evidence.record(
        exported=exported,
        recipe=settings.recipe.name,
        distillation=student.describe(),
        student_only=student.student_only,
        notes=notes + teachers.caveats(job, teacher),
        galleries=galleries(evidence),
    )
    write_report([out], out / "report.html")
    say(f"{verdict(results)}\nReport: {out / 'report.html'}")
    if failure:
        raise failure
    say(f"The {exported} as ONNX: {file}")
    return results
