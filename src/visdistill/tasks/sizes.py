"""Choosing image sizes."""

import math
from statistics import median_low

from visdistill.data.catalog import Catalog
from visdistill.structures import Size


def typical_size(data: Catalog) -> Size:
    sizes = [item.size for items in data.splits.values() for item in items]
    return median_low(height for height, _ in sizes), median_low(width for _, width in sizes)


def with_area(size: Size, area: float) -> Size:
    """The size of about that shape and area whose sides are multiples of 32, a network's coarsest stride."""
    scale = math.sqrt(area / math.prod(size))
    return max(1, round(size[0] * scale / 32)) * 32, max(1, round(size[1] * scale / 32)) * 32


def scaled(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def within(size: Size, max_side: int | None) -> Size:
    return scaled(size, max_side / max(size)) if max_side and max(size) > max_side else size
