"""The report's charts. Class and term names go in HTML captions, where any script and sign is safe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from visdistill.reporting.records import Results
from visdistill.reporting.saved_run import SavedRun, data_uri
from visdistill.reporting.tables import TRAINED_ROLES
from visdistill.reporting.wording import metric_name, role_colour

Points = Sequence[tuple[float, float]]

_MOST_POINTS = 300
_MOST_MARKED_POINTS = 20
_MOST_CLASS_CHARTS = 11
_INK = "#5b6472"
_STYLE = {
    "svg.hashsalt": "visdistill",  # The same records give the same bytes.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c9ced6",
    "axes.labelcolor": _INK,
    "axes.grid": True,
    "grid.color": "#eceef2",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclass(frozen=True)
class Chart:
    title: str
    roles: list[str]
    picture: str
    """An SVG data URI."""


def trade_off(results: Results) -> Chart | None:
    """Score against latency. A line runs from each median to its 95th percentile."""
    timed = {role: model for role, model in results.models.items() if model.latency_ms}

    def draw(axes: Axes) -> None:
        axes.set(xlabel="latency (ms)", ylabel=f"{metric_name(results.metric)} (%)")
        for role, model in timed.items():
            median, colour = model.latency_ms or 0, role_colour(role)
            axes.plot((median, model.latency_p95_ms or median), [model.score] * 2, color=colour, linewidth=1)
            # A file often lies on top of its network, so it is a ring around it.
            size, fill = (5, colour) if role in TRAINED_ROLES else (9, "none")
            axes.plot(median, model.score, "o", color=colour, markersize=size, markerfacecolor=fill)
        axes.margins(0.08, 0.15)
        axes.set_xlim(left=0)

    return Chart("Score against latency", list(timed), _drawn(draw)) if len(timed) > 1 else None


def training_curves(run: SavedRun) -> list[Chart]:
    """The score, the whole loss and each of its terms, for every role that kept a log."""
    score_title = f"Validation {metric_name(run.results.metric)}"
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {score_title: {}, "Total loss": {}}
    for role in run.results.models:
        for entry in run.log(role):
            terms = {f"Term: {name}": value for name, value in entry.get("terms", {}).items()}
            values = {score_title: entry.get("score"), "Total loss": entry.get("loss"), **terms}
            for title, value in values.items():
                if value is not None:
                    curves.setdefault(title, {}).setdefault(role, []).append((entry["step"], value))
    return [_chart(title, lines, "step") for title, lines in curves.items() if lines]


def reliability(run: SavedRun) -> Chart | None:
    lines = {
        role: [(each["confidence"], each["accuracy"]) for each in calibration["bins"]]
        for role, calibration in _detail_by_role(run, "calibration").items()
    }
    return _chart("Reliability", lines, "confidence (%)", "accuracy (%)", diagonal=True) if lines else None


def precision_recall(run: SavedRun) -> list[Chart]:
    """The mean over classes, then a chart for each class; if they are many, for the weakest."""
    by_class: dict[str, dict[str, list[float]]] = {}
    for role, curves in _detail_by_role(run, "precision_recall").items():
        for name, precisions in curves.items():
            if precisions:
                by_class.setdefault(name, {})[role] = precisions
    names = list(by_class)
    if len(names) > _MOST_CLASS_CHARTS:
        names = sorted(names, key=lambda name: sum(by_class[name].get("student", [])))[:_MOST_CLASS_CHARTS]
    charts = [_precision_chart(name, by_class[name]) for name in names]
    if len(by_class) > 1:
        mean = {
            role: np.mean([curves[role] for curves in by_class.values() if role in curves], axis=0).tolist()
            for role in by_class[names[0]]
        }
        charts.insert(0, _precision_chart(f"Mean of {len(by_class)} classes", mean))
    return charts


def _detail_by_role(run: SavedRun, key: str) -> dict[str, Any]:
    """Exported copies are left out: their lines would hide the original's."""
    models = run.results.models.items()
    return {
        role: model.details[key] for role, model in models if role in TRAINED_ROLES and key in model.details
    }


def _precision_chart(title: str, precisions: Mapping[str, list[float]]) -> Chart:
    """Precisions are fractions, at evenly spaced recalls from 0 to 1."""
    lines = {
        role: [(100 * index / (len(values) - 1), 100 * value) for index, value in enumerate(values)]
        for role, values in precisions.items()
    }
    return _chart(title, lines, "recall (%)", "precision (%)")


def _chart(
    title: str, lines: Mapping[str, Points], x_label: str, y_label: str | None = None, diagonal: bool = False
) -> Chart:
    """A line for each role. With a `y_label`, both axes are percentages."""

    def draw(axes: Axes) -> None:
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if y_label:
            axes.set(ylabel=y_label, xlim=(0, 102), ylim=(0, 103))
        if diagonal:
            axes.plot((0, 100), (0, 100), color=_INK, linewidth=0.7, linestyle="--")
        for role, points in lines.items():
            # Means of neighbours keep a week's log as light, and as legible, as a minute's.
            blocks = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
            x, y = np.array([block.mean(axis=0) for block in blocks]).T
            marker = "o" if len(points) <= _MOST_MARKED_POINTS else None
            axes.plot(x, y, color=role_colour(role), linewidth=1.4, marker=marker, markersize=3)

    return Chart(title, list(lines), _drawn(draw))


def _drawn(draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.4, 2.3))
        axes = figure.add_axes((0.16, 0.18, 0.8, 0.78))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        draw(axes)
        svg = BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return data_uri(svg.getvalue(), "image/svg+xml")
