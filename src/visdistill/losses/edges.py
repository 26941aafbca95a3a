"""Distillation on the pixels near class boundaries."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from visdistill.errors import UserError
from visdistill.losses.alignment import match_size
from visdistill.losses.masks import VOID, check_pixels, grid_weights, ignored_label, is_labelled, within
from visdistill.losses.numerics import divisor, kl, soften
from visdistill.losses.precision import full_precision

CHUNKS = 8
SMALLEST_CHUNK = 2**15


def _window_max(values: Tensor, radius: int) -> Tensor:
    """The maximum of non-negative B×H×W values over a square, by doubling the span along each axis."""
    values, side = F.pad(values, (radius,) * 4), 2 * radius + 1
    for dim in (1, 2):
        span = 1
        while span < side:
            step = min(span, side - span)
            length = values.shape[dim] - step
            values = torch.maximum(values.narrow(dim, 0, length), values.narrow(dim, step, length))
            span += step
    return values


def edge_band(labels: Tensor, radius: int = 8, ignore_index: int = VOID) -> Tensor:
    """B×H×W booleans: labelled pixels that have another class within `radius` rows and columns.

    Image borders and ignored pixels are not edges.
    """
    if radius < 1:
        raise UserError(f"radius is {radius}, which leaves no band. Use at least 1.")
    valid = is_labelled(labels, ignore_index)
    # Another class is a higher label or a lower one. Ignored pixels rank 0 both ways.
    rising = labels.int() + 1
    ranks = (rising * valid, (torch.iinfo(torch.int32).max - rising) * valid)
    higher, lower = (_window_max(rank, radius) > rank for rank in ranks)
    return (higher | lower) & valid


def _chunks(weights: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Image, row and column of the pixels with any weight."""
    pixels = weights.nonzero()
    for chunk in pixels.split(max(SMALLEST_CHUNK, len(pixels) // CHUNKS + 1)):
        yield chunk[:, 0], chunk[:, 1], chunk[:, 2]


@full_precision
def _divergence(student: Tensor, teacher: Tensor, weights: Tensor, temperature: float) -> Tensor:
    return (kl(teacher, student, 1, temperature) * weights).sum()


@full_precision
def _gradient(student: Tensor, teacher: Tensor, weights: Tensor, temperature: float) -> Tensor:
    difference = soften(student, temperature).softmax(1) - soften(teacher, temperature).softmax(1)
    return difference * (temperature * weights[:, None])


class _SparseKL(torch.autograd.Function):
    """Σ w·T²·KL over the pixels with any weight, a chunk at a time.

    The softmaxes are recomputed on the way back, so the gradient is the only full-size tensor made.
    """

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, weights: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(student, teacher, weights)
        ctx.temperature, ctx.chunks = temperature, list(_chunks(weights))
        parts = [
            _divergence(student[b, :, y, x], teacher[b, :, y, x], weights[b, y, x], temperature)
            for b, y, x in ctx.chunks
        ]
        return torch.stack(parts).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        student, teacher, weights = ctx.saved_tensors
        gradient = torch.zeros_like(student)
        for b, y, x in ctx.chunks:
            scale = upstream * weights[b, y, x]
            rows = _gradient(student[b, :, y, x], teacher[b, :, y, x], scale, ctx.temperature)
            gradient[b, :, y, x] = rows.to(gradient.dtype)
        return gradient, None, None, None


def edge_kd(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    temperature: float = 2.0,
    radius: int = 8,
    ignore_index: int | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`pixel_kd` on the `edge_band` of B×H×W labels. Logits are B×K×h×w; `radius` is in label pixels."""
    check_pixels("labels", labels, teacher)
    # Not under `loss`: promoting whole maps would cost the memory that selecting the band saves.
    if student.shape != teacher.shape:
        student = full_precision(match_size)(student, teacher.detach())
    band = within(edge_band(labels, radius, ignored_label(ignore_index, teacher.shape[1])), mask)
    weights = grid_weights(band, teacher)
    assert weights is not None
    return _SparseKL.apply(student, teacher.detach(), weights[:, 0] / divisor(weights.sum()), temperature)
