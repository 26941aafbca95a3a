"""How the report names and colours roles, and writes figures."""

from visdistill.reporting.records import GainRecord

MISSING = "–"

_METRICS = {"miou": "mIoU", "map": "mAP", "top1": "top-1 accuracy"}
_CLASS_METRICS = {"miou": "IoU", "map": "AP", "top1": "Accuracy"}
_SMALL_OBJECTS_METRICS = {"miou": "the recall of their pixels"}
_ROLES = {
    "teacher": ("Teacher", "#d97706"),
    "baseline": ("Baseline", "#7b8494"),
    "student": ("Student", "#2563eb"),
    "onnx": ("ONNX", "#0d9488"),
    "int8": ("ONNX int8", "#9333ea"),
}


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric)


def class_metric_name(metric: str) -> str:
    return _CLASS_METRICS.get(metric, metric)


def small_objects_metric_name(metric: str) -> str:
    return _SMALL_OBJECTS_METRICS.get(metric, metric_name(metric))


def role_name(role: str) -> str:
    return _ROLES[role][0] if role in _ROLES else role


def role_colour(role: str) -> str:
    return _ROLES[role][1] if role in _ROLES else "#111827"


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1f}"


def signed(points: float | None, decimals: int = 1) -> str:
    return MISSING if points is None else f"{points:+z.{decimals}f}".replace("-", "−")


def interval(gain: GainRecord | None) -> str:
    return MISSING if gain is None or gain.low is None else f"{signed(gain.low)} to {signed(gain.high)}"


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def operations(count: float | None) -> str:
    return f"{count / 1e9:,.2f} G" if count and count >= 1e9 else parameters(count)


def parameters(count: float | None) -> str:
    if count is None:
        return MISSING
    return f"{count / 1e6:.2f} M" if count >= 1e5 else f"{count:,.0f}"


def file_size(size: float | None) -> str:
    if size is None:
        return MISSING
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def milliseconds(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.{2 if value < 10 else 1}f} ms"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
