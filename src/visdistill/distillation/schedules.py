"""Numbers that change as training goes on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, PlainValidator

from visdistill.distillation.settings import Fraction, NonNegative, check_fields, checked, from_keys
from visdistill.errors import UserError

_SETTINGS = {
    "constant": ("value",),
    "step": ("start", "end", "at"),
    "linear": ("start", "end"),
    "cosine": ("start", "end"),
    "piecewise": ("points",),
    "phase": ("start", "end", "at"),
}
_DEFAULTS = {"step": {"at": 0.5}, "phase": {"start": 1.0, "end": 2.0, "at": 1 / 3}}


@dataclass
class Schedule:
    """A number as a function of progress, from 0 at the first step to 1 after the last.

    `step` jumps from `start` to `end` when progress reaches `at`. `phase` holds `start` until `at`, then
    rises linearly to `end`. `piecewise` joins `points`, which are (progress, value), by straight lines.
    """

    schedule: Literal["constant", "step", "linear", "cosine", "piecewise", "phase"] = "piecewise"
    start: NonNegative | None = None
    end: NonNegative | None = None
    at: Fraction | None = None
    points: list[tuple[Fraction, NonNegative]] | None = None
    value: NonNegative | None = None

    def __post_init__(self) -> None:
        check_fields(self, "schedule")
        wanted = _SETTINGS[self.schedule]
        given = {key: value for key, value in vars(self).items() if value is not None and key != "schedule"}
        given = _DEFAULTS.get(self.schedule, {}) | given
        if set(given) != set(wanted):
            raise UserError(f"A {self.schedule} schedule takes {', '.join(wanted)}, not {sorted(given)}.")
        if "value" in given:
            self.corners = [(0.0, given["value"])]
        elif "points" in given:
            self.corners = given["points"]
            if not self.corners or any(a[0] >= b[0] for a, b in pairwise(self.corners)):
                raise UserError(
                    "A schedule's points are [progress, value] pairs in order of rising progress."
                )
        else:
            self.corners = [(given.get("at", 0.0), given["start"]), (1.0, given["end"])]

    def __call__(self, progress: float) -> float:
        if self.schedule == "step":
            (at, start), (_, end) = self.corners
            return start if progress < at else end
        if self.schedule == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return float(np.interp(progress, [at for at, _ in self.corners], levels(self)))

    def require_length(self, total_steps: int | None, label: str) -> None:
        if total_steps is None and len(set(levels(self))) > 1:
            raise UserError(f"{label} follows a schedule, so the Distiller needs `total_steps`. Pass it.")

    def __str__(self) -> str:
        return f"{' to '.join(f'{level:g}' for level in levels(self))} ({self.schedule})"


def levels(number: float | Schedule) -> list[float]:
    """The values between which a number moves."""
    return [value for _, value in number.corners] if isinstance(number, Schedule) else [number]


def value_at(number: float | Schedule, progress: float) -> float:
    return number(progress) if isinstance(number, Schedule) else number


def _parse(number: Any) -> float | Schedule:
    if number == "phase":
        return Schedule("phase")
    if isinstance(number, Mapping):
        return from_keys(Schedule, number, "A schedule")
    return number if isinstance(number, Schedule) else checked(number, NonNegative, "A number or schedule")


def _above_zero(number: float | Schedule) -> float | Schedule:
    if min(levels(number)) <= 0:
        raise ValueError("It must stay above 0")
    return number


Weight: TypeAlias = Annotated[float | Schedule, PlainValidator(_parse)]
"""A number, a `Schedule`, a mapping of a schedule's settings, or "phase"."""
Temperature: TypeAlias = Annotated[Weight, AfterValidator(_above_zero)]
