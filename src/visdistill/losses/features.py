"""Losses that compare feature maps place by place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from visdistill.losses.alignment import Levels, align, check_axes, check_choice, check_levels, resize
from visdistill.losses.masks import counted_images, grid_weights
from visdistill.losses.numerics import divisor, moments, unit, weighted_mean
from visdistill.losses.precision import full_precision, loss

POSITIONS = (2, 3)


@loss
def hint(
    student: Tensor,
    teacher: Tensor,
    normalize: str = "none",
    adapter_weight: Tensor | None = None,
    adapter_bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Romero et al. 2015: the MSE of B×C×H×W maps, B×N×C tokens or B×C vectors. `mask` is B×H×W.

    `normalize="per_channel"` scales each channel to length 1 and `"per_pixel"` each position. The squared
    difference is then summed along that axis, so the loss lies between 0 and 4.
    """
    check_choice("normalize", normalize, ("none", "per_channel", "per_pixel"))
    student, teacher = align(student, teacher, adapter_weight, adapter_bias)
    weights = grid_weights(mask, teacher)
    if normalize == "per_channel":
        if weights is not None:
            student, teacher = student * weights.sqrt(), teacher * weights.sqrt()
        channels = (unit(student, POSITIONS) - unit(teacher, POSITIONS)).square().sum(POSITIONS)
        return weighted_mean(channels.mean(1), counted_images(weights))
    if normalize == "per_pixel":
        return weighted_mean((unit(student, 1) - unit(teacher, 1)).square().sum(1, keepdim=True), weights)
    return weighted_mean((student - teacher).square().sum(1, keepdim=True), weights) / teacher.shape[1]


def multi_hint(
    student: Levels,
    teacher: Levels,
    weights: Sequence[float] = (1.0, 4.0, 8.0),
    normalize: str = "none",
    mask: Tensor | None = None,
) -> Tensor:
    """Σ w·`hint` over stages, shallow to deep. The student's maps have passed their adapters."""
    check_levels(student, teacher, weights)
    stages = [w * hint(student[i], teacher[i], normalize, mask=mask) for i, w in enumerate(weights)]
    return torch.stack(stages).sum()


@full_precision
def attention_map(features: Tensor, norm: str = "l2", size: Sequence[int] | None = None) -> Tensor:
    """B×C×H×W to B×H×W: Σ over channels of the squares, resized to `size`, then normalised per image."""
    check_choice("norm", norm, ("l2", "l1"))
    energy = resize(features.square().sum(1, keepdim=True), size or features.shape[2:])[:, 0]
    if norm == "l2":
        return unit(energy, (1, 2))
    return energy / divisor(energy.sum((1, 2), keepdim=True)).clamp_min(1e-8)


@loss
def at(student: Tensor, teacher: Tensor, norm: str = "l2", reduction: str = "sum") -> Tensor:
    """Zagoruyko and Komodakis 2017: the squared distance of `attention_map`s. Channels may differ.

    `reduction` sums or averages over positions. Only the sum keeps its size as the maps grow.
    """
    check_choice("reduction", reduction, ("sum", "mean"))
    check_axes(student, teacher, 1)
    squares = (attention_map(student, norm, teacher.shape[2:]) - attention_map(teacher, norm)).square()
    return squares.sum() / len(squares) if reduction == "sum" else squares.mean()


@loss
def l2_ssim(student: Tensor, teacher: Tensor, alpha: float = 0.7) -> Tensor:
    """α·MSE + (1−α)·(1 − SSIM), with one SSIM for each whole channel of B×C×H×W maps.

    SSIM alone rates a negated map as a match, so tap after a ReLU and keep α above 0.
    """
    student, teacher = align(student, teacher)
    s, t = student.mean(POSITIONS, keepdim=True), teacher.mean(POSITIONS, keepdim=True)
    ss, tt, st, count = moments(student, teacher, POSITIONS)
    brightness = (2 * s * t + 1e-4) / (s * s + t * t + 1e-4)
    structure = (2 * st / count + 9e-4) / ((ss + tt) / count + 9e-4)
    return alpha * (student - teacher).square().mean() + (1 - alpha) * (1 - (brightness * structure).mean())
