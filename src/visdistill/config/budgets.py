"""What the shipped file must keep to. A budget that it misses fails the command, once all is written."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat

from visdistill.config.reading import Schema

_FACTORS = {"k": "e3", "m": "e6", "b": "e9", "g": "e9"}


def _count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return float(re.sub(r"\s*([kmbg])$", lambda unit: _FACTORS[unit[1]], value.strip().lower()))
    except ValueError:
        raise ValueError(f"{value!r} is not a count. Write 3M, 500k, 3e6 or 3000000.") from None


class DeviceBudgets(Schema):
    max_params: Annotated[PositiveFloat, BeforeValidator(_count)] | None = None
    """Most parameters of the shipped model: 3M, 500k or 3e6."""
    max_latency_ms: PositiveFloat | None = None
    """Longest median time of the shipped file for one image, on this machine's CPU."""
    max_memory_mb: PositiveFloat | None = None
    """Most memory that the shipped file takes to load and run."""


class Budgets(DeviceBudgets):
    max_gap: NonNegativeFloat | None = None
    """Points that the shipped file may score below the teacher."""
