"""Per-image counts from which accuracy and mIoU follow for any resample. See `Tally`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SMALL_AREA = 32**2
"""Pixels of the largest object that COCO calls small."""


@dataclass(frozen=True)
class Hits:
    """The share of images that are right."""

    right: Tensor
    """N, bool."""
    targets: Tensor
    """N class indices."""

    def __len__(self) -> int:
        return len(self.right)

    def scores(self, counts: Tensor, classes: Sequence[int] | None = None) -> Tensor:
        counted = torch.ones_like(self.right)
        if classes is not None:
            counted = torch.isin(self.targets, self.targets.new_tensor(classes))
        right, images = (torch.stack([self.right & counted, counted]).float() @ counts).double()
        return 100 * right / images


@dataclass(frozen=True)
class Ratios:
    """The mean over classes of one sum over images divided by another, skipping classes with 0/0."""

    parts: Tensor
    """N×K."""
    wholes: Tensor

    def __len__(self) -> int:
        return len(self.parts)

    def scores(self, counts: Tensor, classes: Sequence[int] | None = None) -> Tensor:
        parts, wholes = (each.T.double() @ counts.double() for each in (self.parts, self.wholes))
        return 100 * (parts / wholes)[slice(None) if classes is None else list(classes)].nanmean(0)
