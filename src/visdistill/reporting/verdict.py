"""Did distillation help? One sentence that claims no more than the scores show."""

from typing import Literal

from visdistill.reporting.records import Results
from visdistill.reporting.wording import metric_name

Outcome = Literal["helped", "hurt", "unclear"]

NOISE = 1.0
"""Points. Another seed alone moves a score by about this much."""


def difference(score: float | None, other: float | None) -> float | None:
    """Of the two scores as they are shown, to one decimal, so that the figures on a page add up."""
    return None if score is None or other is None else round(round(score, 1) - round(other, 1), 1)


def gain(results: Results, role: str = "student") -> float | None:
    """Points above the baseline, if the run has both models."""
    scores = {name: model.score for name, model in results.models.items()}
    return difference(scores.get(role), scores.get("baseline"))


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
    return f"{opening}{where}: {scores}, and under a point from one seed is too small to call"


def _teacher_clause(results: Results, points: float) -> str:
    gap = gain(results, "teacher")
    if gap is None:
        return ""
    score = f"{results.models['teacher'].score:.1f}"
    if gap < NOISE:
        return f"; the teacher ({score}) is {'no' if gap <= 0 else 'hardly'} better than the baseline"
    if points < NOISE:
        return ""
    if points > gap:
        return f" that takes it past the teacher ({score})"
    return f" that closes {points / gap:.0%} of the gap to the teacher ({score})"
