"""Bringing a student's tensor into the shape of the teacher's, or saying why that cannot be done."""

from collections.abc import Collection, Sequence, Sized
from typing import TypeAlias

import torch.nn.functional as F
from torch import Tensor

from visdistill.errors import UserError, suggest

Levels: TypeAlias = Sequence[Tensor] | Tensor
"""Several maps: a list, or a tensor that stacks them on a new first axis."""


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{option} cannot be {value!r}. {suggest(value, choices)}")


def check_axes(student: Tensor, teacher: Tensor, axes: int | None = None) -> None:
    """Require the same rank, and the same sizes on the first `axes` axes (default: on all)."""
    if student.ndim != teacher.ndim or student.shape[:axes] != teacher.shape[:axes]:
        raise UserError(
            f"The student's shape {tuple(student.shape)} does not fit the teacher's {tuple(teacher.shape)}. "
            "Give both the same batch; match channels with an adapter, and classes with map_classes."
        )


def check_levels(student: Sized, teacher: Sized, weights: Sized | None = None) -> None:
    if not len(student) == len(teacher) > 0:
        raise UserError(
            f"Got {len(student)} student maps and {len(teacher)} teacher maps. Give one of each a level."
        )
    if weights is not None and len(weights) != len(student):
        raise UserError(
            f"Got {len(weights)} weights for {len(student)} pairs of maps. Give one for each pair."
        )


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """B×C×h×w to B×C×H×W, bilinearly."""
    if maps.shape[2:] == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=False)


def match_size(student: Tensor, teacher: Tensor, *, same_channels: bool = True) -> Tensor:
    """The student on the teacher's grid. Only the height and width of maps may differ."""
    if student.ndim != 4:
        check_axes(student, teacher, None if same_channels else 1)
        return student
    check_axes(student, teacher, 2 if same_channels else 1)
    return resize(student, teacher.shape[2:])


def as_map(features: Tensor) -> Tensor:
    """Vectors B×C become B×C×1×1 and tokens B×N×C become B×C×N×1. Maps stay."""
    if features.ndim == 2:
        return features[:, :, None, None]
    return features.transpose(1, 2)[..., None] if features.ndim == 3 else features


def align(
    student: Tensor, teacher: Tensor, adapter_weight: Tensor | None = None, adapter_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Two maps of one shape: the student passes the 1×1 adapter, if there is one, and is then resized."""
    if adapter_weight is not None:
        kernel = adapter_weight.flatten(1).to(student.dtype)
        bias = None if adapter_bias is None else adapter_bias.to(student.dtype)
        student = (
            F.conv2d(student, as_map(kernel), bias) if student.ndim == 4 else F.linear(student, kernel, bias)
        )
    return as_map(match_size(student, teacher)), as_map(teacher)
