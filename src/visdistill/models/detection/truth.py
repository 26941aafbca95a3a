"""A batch's boxes in fixed shapes, so that losses work on all images at once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visdistill.structures import Boxes


class Truth(NamedTuple):
    boxes: Tensor
    """B×G×4, as fractions of the image. G is at least 1."""
    labels: Tensor
    """B×G."""
    real: Tensor
    """B×G, bool: an object to find, as opposed to padding, a crowd or a box with no area."""
    crowd: Tensor
    """B×G, bool: a region in which nothing counts as background."""
    labelled: Tensor
    """B, bool."""


def stack_truth(targets: list[Boxes | None], extent: Tensor) -> Truth:
    """`extent` is B×4: each image's width, height, width and height, in the pixels of `targets`."""
    # A row is a box, its label and its crowd flag. Every image has a row of padding, so G is never 0.
    padding = torch.zeros(1, 6, device=extent.device)
    rows = [
        padding if target is None or not len(target.xyxy) else _rows(target, extent) for target in targets
    ]
    table = pad_sequence(rows, batch_first=True)
    boxes = (table[..., :4] / extent[:, None]).clamp(0, 1)
    has_area, crowd = (boxes[..., 2:] > boxes[..., :2]).all(-1), table[..., 5] > 0
    labelled = torch.tensor([target is not None for target in targets]).to(extent.device, non_blocking=True)
    return Truth(boxes, table[..., 4].long(), has_area & ~crowd, has_area & crowd, labelled)


def _rows(target: Boxes, like: Tensor) -> Tensor:
    crowd = torch.zeros_like(target.labels) if target.crowd is None else target.crowd
    return torch.column_stack([target.xyxy, target.labels, crowd]).to(like, non_blocking=True)
