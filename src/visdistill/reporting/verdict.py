"""Did distillation help? Sentences that claim no more than the scores show."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from visdistill.reporting import wording
from visdistill.reporting.records import Comparison, GainRecord, RecipeRecord, Results, SeedRecord

Outcome = Literal["helped", "hurt", "unclear"]

NOISE = 1.0
"""Points. Another seed alone moves a score by about this much."""
_FEWEST_IMAGES = 10
"""With fewer, a bootstrap interval is far too narrow."""


def difference(score: float | None, other: float | None) -> float | None:
    """Of the two scores as they are shown, to one decimal, so that the figures on a page add up."""
    return None if score is None or other is None else round(round(score, 1) - round(other, 1), 1)


def mean_scores(seeds: Sequence[SeedRecord]) -> tuple[float, float]:
    """The baseline's and the student's."""
    return fmean(seed.baseline for seed in seeds), fmean(seed.student for seed in seeds)


def scores(results: Results) -> dict[str, float]:
    """By role. With several seeds, the baseline's and the student's are means."""
    found = {role: model.score for role, model in results.models.items()}
    if results.seed_gain:
        found["baseline"], found["student"] = mean_scores(results.seeds)
    return found


def gain(results: Results, role: str = "student") -> float | None:
    """Points above the baseline, if the run has both models."""
    return difference(scores(results).get(role), scores(results).get("baseline"))


def gap_closed(results: Results) -> float | None:
    """`None` if the teacher leads by so little that the share would be noise."""
    points, gap = gain(results), gain(results, "teacher")
    return None if points is None or gap is None or gap < NOISE else points / gap


def judge(points: float | None, spread: GainRecord | None = None, over_seeds: bool = False) -> Outcome:
    if points is None or _doubt(points, spread, over_seeds):
        return "unclear"
    return "helped" if points > 0 else "hurt"


def outcome(results: Results) -> Outcome:
    return judge(gain(results), results.seed_gain or results.gain, bool(results.seed_gain))


def verdict(results: Results) -> str:
    points = gain(results)
    where = " on synthetic data" if results.data.synthetic else ""
    if points is None:
        missing = "baseline" if "student" in results.models else "student"
        return f"This run{where} has no {missing}, so it cannot show whether distillation helped."
    clauses = [_comparison(results, points, where), _teacher_clause(results, points)]
    if outcome(results) != "unclear" and results.seed_gain and _includes_zero(results.gain):
        clauses.append(
            f"; over images, the first seed's interval ({wording.interval(results.gain)}) includes zero"
        )
    if results.student_only:
        clauses.append(f"; only the student got {' and '.join(results.student_only)}")
    if points and results.chosen_on and results.exported == ("baseline" if points > 0 else "student"):
        clauses.append(f"; the {results.exported} is exported, as it won on the {results.chosen_on} split")
    return "".join(clauses) + "."


def choices(results: Results) -> str:
    """Which split was scored, and what that split had a say in."""
    opening = (
        f"Scores are on the {results.split} split. No checkpoint is chosen by score: each model is its last."
    )
    if not (results.chosen_on and results.exported):
        return opening
    chose = f"chose the {results.exported} for export"
    if results.chosen_on == results.split:
        return f"{opening} The same split {chose}, so the files' scores are a little optimistic."
    return f"{opening} The {results.chosen_on} split {chose}."


def pair_of(comparison: Comparison, row: RecipeRecord) -> tuple[float, float | None]:
    """The baseline's score and the recipe's. With several seeds, their means."""
    return mean_scores(row.seeds) if row.seed_gain else (comparison.baseline.score, row.score)


def outcome_of(comparison: Comparison, row: RecipeRecord) -> Outcome:
    return judge(
        difference(*reversed(pair_of(comparison, row))), row.seed_gain or row.gain, bool(row.seed_gain)
    )


def winner(comparison: Comparison) -> str:
    """The recipes are in their order."""
    best = comparison.recipes[0]
    baseline, score = pair_of(comparison, best)
    if score is None or (points := difference(score, baseline)) is None:
        return "Every recipe failed."
    opening = "The baseline beat every recipe. " if points < 0 else ""
    return (
        f"{opening}The best recipe is {best.recipe}: {score:.1f} {wording.metric_name(comparison.metric)} "
        f"against the baseline's {baseline:.1f}"
        f"{_difference(points, best.seed_gain or best.gain, bool(best.seed_gain))}."
    )


def standard(comparison: Comparison) -> str:
    """What the recipes were measured against."""
    teacher, baseline = (
        f" ({model.architecture})" if model.architecture else ""
        for model in (comparison.teacher, comparison.baseline)
    )
    seeds = len(comparison.recipes[0].seeds)
    means = f" Scores and gains are means of {seeds} seeds; the interval over images is the first seed's."
    return (
        f"The teacher{teacher} scores {comparison.teacher.score:.1f} and the "
        f"baseline{baseline} {pair_of(comparison, comparison.recipes[0])[0]:.1f}."
        f"{means * (seeds > 1)} The {comparison.split} split gives both the scores and their order, so the "
        "best of close recipes is partly the luckiest."
    )


def _includes_zero(spread: GainRecord | None) -> bool:
    return spread is not None and spread.low is not None and spread.low <= 0 <= (spread.high or 0)


def _doubt(points: float, spread: GainRecord | None, over_seeds: bool) -> str | None:
    """Why the difference cannot be called, if it cannot."""
    if _includes_zero(spread):
        return "that interval includes zero, so the difference may be chance"
    if over_seeds:
        return None if points else "that is too small to call"
    if spread and spread.samples < _FEWEST_IMAGES:
        return f"under {_FEWEST_IMAGES} images are too few to call it"
    return "under a point from one seed is too small to call" if abs(points) < NOISE else None


def _difference(points: float, spread: GainRecord | None, over_seeds: bool) -> str:
    text = f", a {'loss' if points < 0 else 'gain'} of {abs(points):.1f} points"
    if spread and spread.low is not None:
        over = f"{spread.samples} seeds" if over_seeds else "images"
        text += f" (95% interval over {over}: {wording.interval(spread)})"
    doubt = _doubt(points, spread, over_seeds)
    return f"{text}, but {doubt}" if doubt else text


def _comparison(results: Results, points: float, where: str) -> str:
    opening = {
        "helped": f"Distillation helped{where}",
        "hurt": f"The baseline won{where}, so distillation did not help",
        "unclear": ("The baseline came out ahead" if points < 0 else "Distillation made no clear difference")
        + where,
    }[outcome(results)]
    found, over_seeds = scores(results), bool(results.seed_gain)
    return (
        f"{opening}: {'on average ' * over_seeds}the student scores {found['student']:.1f} "
        f"{wording.metric_name(results.metric)} against the baseline's {found['baseline']:.1f}"
        f"{_difference(points, results.seed_gain or results.gain, over_seeds)}"
    )


def _teacher_clause(results: Results, points: float) -> str:
    gap, closed = gain(results, "teacher"), gap_closed(results)
    if gap is None:
        return ""
    score = f"{results.models['teacher'].score:.1f}"
    if closed is None:
        return f"; the teacher ({score}) is {'no' if gap <= 0 else 'hardly'} better than the baseline"
    if outcome(results) != "helped":
        return ""
    if points > gap:
        return f" that takes it past the teacher ({score})"
    return f" that closes {closed:.0%} of the gap to the teacher ({score})"
