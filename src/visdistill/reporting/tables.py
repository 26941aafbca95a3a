"""The report's tables, as plain values. A row or table appears only if the records hold its figures."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from visdistill.reporting import wording
from visdistill.reporting.records import BudgetRecord, Comparison, GainRecord, Results
from visdistill.reporting.verdict import difference, mean_scores, pair_of

TRAINED_ROLES = ("teacher", "baseline", "student")

_MOST_CLASS_ROWS = 30
_EXTREME_CLASS_ROWS = 8
_MOST_MATRIX_CLASSES = 20
_MOST_MISTAKE_ROWS = 8

_DETAIL_TITLES = {
    "top5": "Top-5 accuracy",
    "pixel_accuracy": "Pixel accuracy",
    "map50": "AP at IoU 0.50",
    "map75": "AP at IoU 0.75",
    "map_small": "AP, small objects",
    "map_medium": "AP, medium objects",
    "map_large": "AP, large objects",
}
_FIELDS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "params": ("Parameters", wording.parameters),
    "macs": ("Multiply-adds", wording.operations),
    "bytes": ("File size", wording.file_size),
    "memory_bytes": ("Peak memory", wording.file_size),
    "latency_ms": ("Latency, median", wording.milliseconds),
    "latency_p95_ms": ("Latency, p95", wording.milliseconds),
    "train_seconds": ("Training time", wording.duration),
}
_PART_TITLES = {
    "boundaries": "On boundaries",
    "small_objects": "On small objects",
    "rare_classes": "On rare classes",
}
_BUDGET_UNITS = {
    "max_params": "{:,.0f}",
    "max_latency_ms": "{:,.2f} ms",
    "max_memory_mb": "{:,.2f} MB",
    "max_gap": "{:z.2f} points",
    "max_drop": "{:z.2f} points",
}


@dataclass(frozen=True)
class GainRow:
    title: str
    baseline: float
    student: float
    gain: GainRecord | None = None
    over_seeds: bool = False

    @property
    def points(self) -> float | None:
        return difference(self.student, self.baseline)

    def cells(self) -> tuple[str, ...]:
        scores = wording.percent(self.baseline), wording.percent(self.student)
        return *scores, wording.signed(self.points), wording.interval(self.gain)


@dataclass(frozen=True)
class ClassRow:
    name: str
    scores: dict[str, float | None]
    """By role."""
    gain: float | None
    recall: float | None
    absent: bool


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    rows: list[list[int]]
    """Images of each true class by predicted class. If classes are left out, a last column holds them."""
    mistakes: list[tuple[str, str, int]]
    """True class, predicted class and images, commonest first."""


def gain_rows(results: Results) -> list[GainRow]:
    """The student against the baseline: on the whole split, on its parts, and seed by seed."""
    if not {"baseline", "student"} <= results.models.keys():
        return []
    scores = results.models["baseline"].score, results.models["student"].score
    whole = f"On {results.gain.samples:,} images" if results.gain else "On all images"
    rows = [GainRow(whole, *scores, results.gain)] + [
        GainRow(_PART_TITLES.get(name, name), part.baseline, part.student, part.gain)
        for name, part in results.parts.items()
    ]
    if results.seed_gain:
        rows += [GainRow(f"Seed {each.seed}", each.baseline, each.student) for each in results.seeds]
        rows.append(
            GainRow(
                f"Mean of {len(results.seeds)} seeds", *mean_scores(results.seeds), results.seed_gain, True
            )
        )
    return rows


def reach(gains: Iterable[GainRecord | None]) -> float:
    """How far from zero a picture of these intervals must extend."""
    return max(
        [1.0, *(abs(end or 0) for gain in gains if gain for end in (gain.low, gain.points, gain.high))]
    )


def cost_rows(results: Results) -> dict[str, list[str]]:
    """The bill: a title, and a cell for each model."""
    models = results.models.values()
    return _filled(
        {
            title: [write(getattr(model, field)) for model in models]
            for field, (title, write) in _FIELDS.items()
        }
    )


def budget_cells(budget: BudgetRecord) -> tuple[str, str, str, str]:
    """The flag, its limit, the measured figure and the outcome."""
    write = _BUDGET_UNITS[budget.name].format
    value = "nothing" if budget.value is None else write(budget.value)
    return wording.flag(budget.name), write(budget.limit), value, "pass" if budget.passed else "FAIL"


def ranking(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each recipe that has a score. With seeds, score and gain are their means."""
    scored = [row for row in comparison.recipes if row.score is not None]
    columns = {
        "Recipe": [row.recipe for row in scored],
        wording.metric_name(comparison.metric): [
            wording.percent(pair_of(comparison, row)[1]) for row in scored
        ],
        "Gain": [wording.signed(difference(*reversed(pair_of(comparison, row)))) for row in scored],
        "95% over seeds": [wording.interval(row.seed_gain) for row in scored],
        "95% over images": [wording.interval(row.gain) for row in scored],
        "Training": [wording.duration(row.train_seconds) for row in scored],
        "Teacher cache": [row.cache or wording.MISSING for row in scored],
    }
    columns = _filled(columns)
    return list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def _filled(rows: dict[str, list[str]]) -> dict[str, list[str]]:
    return {title: cells for title, cells in rows.items() if set(cells) - {wording.MISSING}}


def detail_rows(results: Results) -> dict[str, list[str]]:
    """The task's further scores: a title, and a cell for each model."""
    models = results.models.values()
    rows = {
        title: [wording.percent(model.details.get(key)) for model in models]
        for key, title in _DETAIL_TITLES.items()
    }
    rows["Calibration error"] = [wording.percent(m.details.get("calibration", {}).get("ece")) for m in models]
    rows["Agreement with the teacher"] = [wording.percent(model.agreement) for model in models]
    return _filled(rows)


def savings(results: Results) -> list[tuple[str, str, str]]:
    """The student's costs beside the teacher's: a title, the student's figure and a comparison."""
    tiles = []
    for field in ("params", "latency_ms"):
        ours, theirs = (getattr(results.models.get(role), field, None) for role in ("student", "teacher"))
        if ours:
            title, write = _FIELDS[field]
            share = f"{ours / theirs:.{0 if ours > 0.02 * theirs else 1}%} of the teacher's" if theirs else ""
            tiles.append((title, write(ours), share))
    return tiles


def class_rows(results: Results) -> list[ClassRow]:
    scored = {role: model.per_class for role, model in results.models.items() if model.per_class}
    if not scored:
        return []
    details = results.models["student"].details if "student" in results.models else {}
    absent = set(details.get("absent", ()))
    rows = []
    for name in results.data.classes:
        scores = {role: per_class.get(name) for role, per_class in scored.items()}
        gain = difference(scores.get("student"), scores.get("baseline"))
        unscored = all(score is None for score in scores.values())
        rows.append(
            ClassRow(name, scores, gain, details.get("recall", {}).get(name), unscored or name in absent)
        )
    return rows


def extreme_rows(rows: list[ClassRow]) -> list[ClassRow] | None:
    """Of a list too long to read, the classes that gained most and least. `None` for a short list."""
    if len(rows) <= _MOST_CLASS_ROWS:
        return None
    ranked = sorted((row for row in rows if row.gain is not None), key=lambda row: -(row.gain or 0))
    return ranked[:_EXTREME_CLASS_ROWS] + ranked[_EXTREME_CLASS_ROWS:][-_EXTREME_CLASS_ROWS:]


def confusion(results: Results) -> Confusion | None:
    """The student's confusion matrix; of many classes, only those that it confuses most."""
    student = results.models.get("student")
    if student is None or "confusion" not in student.details:
        return None
    names, cells = results.data.classes, student.details["confusion"]
    mistakes = Counter(
        {(true, guess): images for true, guess, images in cells if true != guess}
    ).most_common()
    most_confused = dict.fromkeys([*(index for pair, _ in mistakes for index in pair), *range(len(names))])
    place = {index: at for at, index in enumerate(sorted(list(most_confused)[:_MOST_MATRIX_CLASSES]))}
    rows = [[0] * min(len(place) + 1, len(names)) for _ in place]
    for true, guess, images in cells:
        if true in place:
            rows[place[true]][place.get(guess, -1)] += images
    commonest = [
        (names[true], names[guess], images) for (true, guess), images in mistakes[:_MOST_MISTAKE_ROWS]
    ]
    return Confusion([names[index] for index in place], rows, commonest)
