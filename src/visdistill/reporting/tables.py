"""The report's tables, as plain values. A row or table appears only if the records hold its figures."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from visdistill.reporting import wording
from visdistill.reporting.records import Results
from visdistill.reporting.verdict import difference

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
    "agreement": ("Agreement with the teacher", wording.percent),
    "params": ("Parameters", wording.parameters),
    "bytes": ("File size", wording.file_size),
    "latency_ms": ("Latency, median", wording.milliseconds),
    "latency_p95_ms": ("Latency, 95th percentile", wording.milliseconds),
    "train_seconds": ("Training time", wording.duration),
}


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


def model_rows(results: Results) -> dict[str, list[str]]:
    """Every figure but the score: a title, and a cell for each model."""
    models = results.models.values()
    rows = {
        title: [wording.percent(model.details.get(key)) for model in models]
        for key, title in _DETAIL_TITLES.items()
    }
    rows["Calibration error"] = [wording.percent(m.details.get("calibration", {}).get("ece")) for m in models]
    for field, (title, write) in _FIELDS.items():
        rows[title] = [write(getattr(model, field)) for model in models]
    return {title: cells for title, cells in rows.items() if set(cells) - {wording.MISSING}}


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
