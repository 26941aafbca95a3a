"""The main job: teacher, baseline, student, export and report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visdistill import ranks
from visdistill.commands.steps import diagnosis, teachers
from visdistill.commands.steps.budgets import require_budgets
from visdistill.commands.steps.claim import claimed
from visdistill.commands.steps.job import Job
from visdistill.commands.steps.opening import Data
from visdistill.commands.steps.pictures import galleries
from visdistill.commands.steps.planning import image_counts, plan
from visdistill.commands.steps.shipping import ship
from visdistill.commands.steps.study import Study
from visdistill.config.settings import RunSettings
from visdistill.console import say
from visdistill.data.catalog import Item
from visdistill.errors import UserError
from visdistill.models.model import Model
from visdistill.reporting.page import write_report
from visdistill.reporting.records import Results, SeedRecord
from visdistill.reporting.verdict import verdict

_ROLES = ("student", "baseline")
_SECONDS_TO_EXPORT = 20
_SECONDS_TO_QUANTISE = 60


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
    with claimed(out):
        return carry_out(plan(RunSettings, data, Path(out), config, trust, options))


def carry_out(job: Job[RunSettings], teacher_labels: list[Item] | None = None) -> Results:
    """`teacher_labels` are the images that the teacher is fine-tuned on, if not the student's."""
    study = Study(job, {"student": job.settings.recipe}, teacher_labels)
    int8 = job.settings.int8 is not False
    previews = study.plan(_SECONDS_TO_EXPORT + int8 * _SECONDS_TO_QUANTISE, passes=1 + int8)
    job.freeze(cache=previews.pop("student").cache_mode)
    study.train_teacher()

    seeds, on_val = [], dict.fromkeys(_ROLES, 0.0)
    for seed in study.seeds():
        study.train_baseline(seed)
        lesson, _ = study.train_student(seed, "student")
        seeds.append(
            SeedRecord(seed=seed.number, **{role: seed.evidence.scores[role].score for role in _ROLES})
        )
        on_val = {role: total + seed.evidence.on_val(role) for role, total in on_val.items()}

    notes = teachers.caveats(job, study.teacher)
    if teacher_labels:
        notes.append(
            f"The teacher learned from {len(teacher_labels):,} labelled images. The baseline and the student "
            f"had the labels of {len(job.labelled):,}; for the others the student had the teacher's answers."
        )
    story = {
        "seeds": seeds if len(seeds) > 1 else [],
        "distillation": lesson.describe(),
        "student_only": lesson.student_only,
        "notes": notes,
    }
    return ranks.on_main(lambda: _conclude(job, study, max(_ROLES, key=on_val.__getitem__), story))


def _conclude(job: Job[RunSettings], study: Study, better: str, story: dict[str, Any]) -> Results:
    evidence, out, failure = study.evidence, job.out, None
    findings = diagnosis.of_student(job, out / "student", evidence.predictors, evidence.scores)
    try:
        story |= _export(job, study, better)
    except UserError as error:  # The models and their evidence are worth having without the file.
        failure = error
    results = evidence.record(
        out / Results.file_name,
        job.settings,
        **image_counts(job),
        **story,
        recipe=job.settings.recipe.name,
        gradient_shares=diagnosis.gradient_shares(out / "student"),
        diagnosis=study.findings + findings,
        galleries=galleries(evidence, out),
    )
    write_report([out], out / "report.html")
    say(f"{verdict(results)}\nReport: {out / 'report.html'}")
    if failure:
        raise failure
    require_budgets(results)
    return results


def _export(job: Job[RunSettings], study: Study, role: str) -> dict[str, Any]:
    model, settings = study.evidence.models[role], job.settings
    assert isinstance(model, Model)
    settings = settings.model_copy(update={"int8": settings.int8 is not False})
    shipped = ship(model, job.data, job.out / "export", settings, (job, study.teacher))
    study.evidence.score_files(shipped.fp32, shipped.int8)
    return {"exported": role, "quantisation": shipped.quantisation}
