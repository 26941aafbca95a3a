"""Which rows and pixels count."""

import torch
import torch.nn.functional as F
from torch import Tensor

from visdistill.errors import UserError

VOID = 255
"""The usual label of an ignored pixel."""


def ignored_label(ignore_index: int | None, classes: int) -> int:
    """The given index; by default 255, unless there are so many classes that 255 is one of them."""
    if ignore_index is not None:
        return ignore_index
    return VOID if classes <= VOID else -1


def is_labelled(labels: Tensor, ignore_index: int) -> Tensor:
    """False for `ignore_index` and for negative labels."""
    valid = labels >= 0
    return valid & (labels != ignore_index) if ignore_index >= 0 else valid


def check_rows(name: str, values: Tensor, logits: Tensor) -> None:
    """Require one value for each row or pixel of logits that have their classes on axis 1."""
    if values.shape != (len(logits), *logits.shape[2:]):
        raise UserError(
            f"The shape {tuple(values.shape)} of {name} does not fit the logits' {tuple(logits.shape)}. "
            "Give one value for each row."
        )


def check_pixels(name: str, values: Tensor, maps: Tensor) -> None:
    if values.ndim != 3 or len(values) != len(maps):
        raise UserError(
            f"The shape {tuple(values.shape)} of {name} does not fit the maps' {tuple(maps.shape)}. "
            "Give B×H×W values, at any resolution."
        )


def grid_weights(mask: Tensor | None, maps: Tensor) -> Tensor | None:
    """A B×H×W mask averaged onto the grid of B×C×h×w maps, as B×1×h×w weights."""
    if mask is None:
        return None
    check_pixels("mask", mask, maps)
    weights = mask.detach()[:, None].to(torch.promote_types(maps.dtype, torch.float32))
    size = (maps.shape[2], maps.shape[3])
    return weights if mask.shape[1:] == size else F.adaptive_avg_pool2d(weights, size)


def within(selected: Tensor, mask: Tensor | None) -> Tensor:
    """B×H×W booleans times a mask of any resolution."""
    weights = grid_weights(mask, selected[:, None])
    return selected if weights is None else selected * weights[:, 0]


def counted_images(weights: Tensor | None) -> Tensor | None:
    """B booleans: the images that have any weight."""
    return None if weights is None else weights.flatten(1).sum(1) > 0
