"""Losses that compare dense distributions: over the classes of a pixel, or the pixels of a channel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from visdistill.errors import UserError
from visdistill.losses.alignment import Levels, align, check_choice, check_levels, resize
from visdistill.losses.logits import cross_entropy, kd
from visdistill.losses.masks import (
    check_pixels,
    counted_images,
    grid_weights,
    ignored_label,
    is_labelled,
    within,
)
from visdistill.losses.numerics import ABSENT, kl, standardize, weighted_mean
from visdistill.losses.precision import loss

CSN_PRESETS = {"default": (0.40, 0.25, 0.20, 0.15), "remote_sensing": (0.55, 0.15, 0.25, 0.05)}
"""Weights of the ASPP branches: the 1×1 branch first, then by rising dilation, without the pooling branch."""


@loss
def seg_ce(
    logits: Tensor,
    labels: Tensor,
    aux_logits: Tensor | None = None,
    aux_weight: float = 0.4,
    ignore_index: int | None = None,
) -> Tensor:
    """Cross-entropy over labelled pixels. B×K×h×w logits are resized to the B×H×W labels."""
    check_pixels("labels", labels, logits)
    main = cross_entropy(resize(logits, labels.shape[1:]), labels, ignore_index)
    if aux_logits is None:
        return main
    return main + aux_weight * seg_ce(aux_logits, labels, ignore_index=ignore_index)


@loss
def pixel_kd(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor | None = None,
    temperature: float = 1.0,
    ignore_index: int | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Liu et al. 2019: T²·KL over the classes of B×K×H×W logits, averaged over pixels.

    `labels` leaves out its ignored pixels, and `mask` those where it is 0. Both are B×H×W at any resolution.
    With a mask alone, pixels that have no label are taught too.
    """
    if labels is not None:
        check_pixels("labels", labels, teacher)
        mask = within(is_labelled(labels, ignored_label(ignore_index, teacher.shape[1])), mask)
    weights = grid_weights(mask, teacher)
    return kd(student, teacher, temperature, None if weights is None else weights[:, 0])


@loss
def cwd(student: Tensor, teacher: Tensor, temperature: float = 4.0, mask: Tensor | None = None) -> Tensor:
    """Shu et al. 2021: T²·KL over the positions of each channel of B×C×H×W maps. `mask` is B×H×W."""
    student, teacher = align(student, teacher)
    weights = grid_weights(mask, teacher)
    if weights is not None:
        # A position's share of the softmax is multiplied by its weight.
        prior = (temperature * weights.log()).clamp_min(ABSENT)
        student, teacher = student + prior, teacher + prior
    channels = kl(teacher.flatten(2), student.flatten(2), 2, temperature)
    return weighted_mean(channels.mean(1), counted_images(weights))


@loss
def _csn_branch(student: Tensor, teacher: Tensor, mask: Tensor | None) -> Tensor:
    student, teacher = align(student, teacher)
    if teacher.shape[1] < 2:
        raise UserError(
            "csn_kl standardises across channels and got only one. Tap a wider layer, or use cwd."
        )
    return cwd(standardize(student, 1e-5), standardize(teacher, 1e-5), 1.0, mask)


def csn_kl(
    student: Levels, teacher: Levels, weights: Sequence[float] | str = "default", mask: Tensor | None = None
) -> Tensor:
    """Σ w·`cwd` at T = 1 over ASPP branches, each B×C×H×W with every pixel standardised across channels.

    `weights` has one number a branch, or names one of `CSN_PRESETS`.
    """
    if isinstance(weights, str):
        check_choice("weights", weights, CSN_PRESETS)
        weights = CSN_PRESETS[weights]
    check_levels(student, teacher, weights)
    return torch.stack([w * _csn_branch(student[i], teacher[i], mask) for i, w in enumerate(weights)]).sum()
