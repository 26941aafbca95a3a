"""What one training step gets."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from visdistill.data.views.geometry import Placement
from visdistill.data.views.mixing import Mix
from visdistill.structures import Boxes, Signals, Targets


class Origin(NamedTuple):
    """How some consecutive rows of a batch were made, so that a teacher's maps can follow them."""

    indices: list[int]
    """Into the pool."""
    placements: list[Placement]
    mix: Mix | None


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """B×C×H×W float32 raw values, as the student sees them."""
    targets: Targets
    valid: Tensor
    """B×H×W bool, false at padding and nodata."""
    origins: list[Origin]
    teacher_images: Tensor | None = None
    """The same views without the student's own changes, for a live teacher."""
    teacher_signals: Signals | None = None
    """The teacher's answer, from a cache."""

    def to(self, device: torch.device) -> Self:
        moved = {name: _moved(value, device) for name, value in vars(self).items() if name != "origins"}
        return replace(self, **moved)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, Boxes):
        return Boxes(**_moved(vars(value), device))
    if isinstance(value, dict):
        return {name: _moved(part, device) for name, part in value.items()}
    return [_moved(part, device) for part in value] if isinstance(value, list) else value
