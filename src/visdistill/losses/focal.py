"""Focal and global distillation (Yang et al. 2022), for one level of a detector's pyramid."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visdistill.errors import UserError
from visdistill.losses.alignment import align, as_map, check_choice
from visdistill.losses.numerics import divisor, soften
from visdistill.losses.precision import full_precision, loss

FGD_PRESETS = {
    "one_stage": {"alpha": 1e-3, "beta": 5e-4, "gamma": 1e-3, "lam": 5e-6},
    "two_stage": {"alpha": 5e-5, "beta": 2.5e-5, "gamma": 5e-5, "lam": 5e-7},
}

Context: TypeAlias = Callable[[Tensor], Tensor] | Mapping[str, Tensor]
"""A `ContextBlock`, or its weights under the names attn_w, attn_b, w1, b1, ln_w, ln_b, w2, b2."""


@full_precision
def _add_context(
    features: Tensor,
    attn_w: Tensor,
    attn_b: Tensor,
    w1: Tensor,
    b1: Tensor,
    ln_w: Tensor,
    ln_b: Tensor,
    w2: Tensor,
    b2: Tensor,
) -> Tensor:
    attention = F.conv2d(features, attn_w, attn_b).flatten(2).softmax(2)
    summary = (features.flatten(2) @ attention.mT)[..., 0]
    hidden = F.layer_norm(F.linear(summary, w1.flatten(1), b1), ln_w.shape, ln_w, ln_b).relu()
    return features + as_map(F.linear(hidden, w2.flatten(1), b2))


class ContextBlock(nn.Module):
    """Adds a learned summary of the whole map to each position. It starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(1, channels // 2)
        # Registered in the order of `_add_context`'s arguments.
        self.attention = nn.Conv2d(channels, 1, 1)
        self.squeeze = nn.Linear(channels, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.expand = nn.Linear(hidden, channels)
        nn.init.kaiming_normal_(self.attention.weight, mode="fan_in", nonlinearity="relu")
        for parameter in self.expand.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return _add_context(features, *self.parameters())


def _cells(edges: Tensor, extent: int, cells: int) -> tuple[Tensor, Tensor]:
    """For n×2 pixel edges along one axis: which cells each covers, and how many before clipping."""
    # Divided by a tensor: CUDA multiplies by the inverse of a plain number, which can be a cell off.
    edges = edges.clamp(0, extent) * cells / edges.new_full((1,), extent)
    first, last = edges[:, :1].floor(), edges[:, 1:].ceil()
    index = torch.arange(cells, device=edges.device)
    return (index >= first) & (index <= last), (last - first + 1).clamp_min(1)


def _foreground(boxes: Tensor, image_size: Sequence[int], maps: Tensor) -> Tensor:
    """H×W: on each cell, the inverse area of the smallest box that covers it."""
    boxes = torch.as_tensor(boxes, dtype=maps.dtype, device=maps.device).detach().reshape(-1, 4)
    if len(boxes) == 0:
        return maps.new_zeros(maps.shape[2:])
    rows, height = _cells(boxes[:, 1::2], int(image_size[0]), maps.shape[2])
    columns, width = _cells(boxes[:, 0::2], int(image_size[1]), maps.shape[3])
    return ((rows / height)[:, :, None] * (columns / width)[:, None]).amax(0)


def _attention(features: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Spatial B×1×N and channel B×C×1 attention, each with mean 1."""
    strength = features.abs().flatten(2)
    _, channels, positions = strength.shape
    spatial = positions * soften(strength.mean(1, keepdim=True), temperature).softmax(2)
    return spatial, channels * soften(strength.mean(2, keepdim=True), temperature).softmax(1)


def _in_context(features: Tensor, context: Context) -> Tensor:
    return _add_context(features, **context) if isinstance(context, Mapping) else context(features)


@loss
def fgd(
    student: Tensor,
    teacher: Tensor,
    boxes: Sequence[Tensor],
    image_size: Sequence[int],
    context_student: Context,
    context_teacher: Context,
    temperature: float = 0.5,
    alpha: float = 1e-3,
    beta: float = 5e-4,
    gamma: float = 1e-3,
    lam: float = 5e-6,
    adapter_weight: Tensor | None = None,
    adapter_bias: Tensor | None = None,
) -> Tensor:
    """α·foreground + β·background + γ·attention + λ·global, for B×C×H×W maps.

    `boxes` holds n×4 xyxy pixels for each image. `image_size` is the height and width that the maps cover,
    padding included.
    """
    student, teacher = align(student, teacher, adapter_weight, adapter_bias)
    if len(boxes) != len(teacher):
        raise UserError(f"Got boxes for {len(boxes)} of {len(teacher)} images. Give 0×4 for an empty image.")
    foreground = torch.stack([_foreground(each, image_size, teacher) for each in boxes]).flatten(1)
    uncovered = (foreground == 0).to(teacher.dtype)
    regions = alpha * foreground + beta * uncovered / divisor(uncovered.sum(1, keepdim=True))

    student_spatial, student_channel = _attention(student, temperature)
    spatial, channel = _attention(teacher, temperature)
    errors = ((student - teacher).square().flatten(2) * channel).sum(1)
    focal = (errors * spatial[:, 0] * regions).sum()
    attention = (student_spatial - spatial).abs().sum() + (student_channel - channel).abs().sum()
    context = (_in_context(student, context_student) - _in_context(teacher, context_teacher)).square().sum()
    return (focal + gamma * attention + lam * context) / len(teacher)


class FGD(nn.Module):
    """`fgd` with its learned parts: two context blocks, and an adapter if the widths differ.

    Keywords (temperature, alpha, beta, gamma, lam) override the preset.
    """

    def __init__(
        self, student_channels: int, teacher_channels: int, preset: str = "one_stage", **settings: float
    ) -> None:
        super().__init__()
        check_choice("preset", preset, FGD_PRESETS)
        for name in settings:
            check_choice("A setting of FGD", name, ("temperature", *FGD_PRESETS[preset]))
        self.settings = FGD_PRESETS[preset] | settings
        same_width = student_channels == teacher_channels
        self.adapter = None if same_width else nn.Conv2d(student_channels, teacher_channels, 1)
        self.context_student = ContextBlock(teacher_channels)
        self.context_teacher = ContextBlock(teacher_channels)

    def forward(
        self, student: Tensor, teacher: Tensor, boxes: Sequence[Tensor], image_size: Sequence[int]
    ) -> Tensor:
        weight, bias = (None, None) if self.adapter is None else (self.adapter.weight, self.adapter.bias)
        return fgd(
            student,
            teacher,
            boxes,
            image_size,
            self.context_student,
            self.context_teacher,
            adapter_weight=weight,
            adapter_bias=bias,
            **self.settings,
        )
