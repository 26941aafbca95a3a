"""Did distillation help? One sentence that claims no more than the scores show."""

from typing import Literal

from visdistill.report.records import Results
from visdistill.report.wording import metric_name

Outcome = Literal["helped", "hurt", "unclear"]

NOISE = 1.0
"""Points. Another seed alone moves a score by about this much."""


def gain(results: Results) -> float | None:
    """The student's score less the baseline's, each rounded as it is shown, so that the figures add up."""
    if not {"student", "baseline"} <= results.models.keys():
        return None
    return _lead(results, "student")


def outcome(results: Results) -> Outcome:
    points = gain(results)
    if points is None or abs(points) < NOISE:
        return "unclear"
    return "helped" if points > 0 else "hurt"


def verdict(results: Results) -> str:
    points = gain(results)
    where = " on synthetic data" if results.data.synthetic else ""
    if points is None:
        missing = "baseline" if "student" in results.models else "student"
        return f"This run{where} has no {missing}, so it cannot show whether distillation helped."
    clauses = [_comparison(results, points, where), _teacher_clause(results, points)]
    if results.student_only:
        clauses.append(f"; only the student got {' and '.join(results.student_only)}")
    return "".join(clauses) + "."


def _lead(results: Results, role: str) -> float:
    return round(round(results.models[role].score, 1) - round(results.models["baseline"].score, 1), 1)


def _comparison(results: Results, points: float, where: str) -> str:
    scores = (
        f"the student scores {results.models['student'].score:.1f} {metric_name(results.metric)}"
        f" against the baseline's {results.models['baseline'].score:.1f}"
    )
    if points >= NOISE:
        return f"Distillation helped{where}: {scores}, a gain of {points:.1f} points"
    if points <= -NOISE:
        return (
            f"The baseline won{where}, so distillation did not help: {scores}, a loss of {-points:.1f} points"
        )
    opening = "The baseline came out just ahead" if points < 0 else "Distillation made no clear difference"
    return f"{opening}{where}: {scores}, and {abs(points):.1f} points from one seed is too small to call"


def _teacher_clause(results: Results, points: float) -> str:
    if "teacher" not in results.models:
        return ""
    gap, score = _lead(results, "teacher"), f"{results.models['teacher'].score:.1f}"
    if gap < NOISE:
        return f"; the teacher ({score}) is {'no' if gap <= 0 else 'hardly'} better than the baseline"
    if points < NOISE:
        return ""
    if points > gap:
        return f" that takes it past the teacher ({score})"
    return f" that closes {points / gap:.0%} of the gap to the teacher ({score})"
