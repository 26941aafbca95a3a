"""Size arithmetic that `torch.export` can follow with dynamic heights and widths."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from visdistill.structures import Size


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, and skipped when the size is right. An exported graph keeps it where sizes may change."""
    sides = (*maps.shape[2:], *size)
    if all(type(side) is int for side in sides) and sides[:2] == sides[2:]:
        return maps
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


def nearest_multiple(size: Sequence[int], step: int) -> Size:
    rows, columns = (torch.sym_max((side + step // 2) // step, 1) for side in size)
    return cast(Size, (rows * step, columns * step))  # symbolic while exporting
