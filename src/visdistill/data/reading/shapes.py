"""Masks that are drawn from polygons and run-length codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TypeAlias

import numpy as np
from affine import Affine
from rasterio.features import rasterize

from visdistill.data.reading.header import crop
from visdistill.data.reading.masks import Codes, Mask
from visdistill.errors import UserError
from visdistill.structures import Size, Window

Ring: TypeAlias = Sequence[Sequence[float]]


@dataclass(frozen=True, slots=True)
class Polygon:
    rings: Sequence[Ring]
    """x, y in pixels: the outline, then any holes."""
    code: int


@dataclass(frozen=True, slots=True)
class Runs:
    """COCO's run-length code: alternate runs outside and inside the object, column by column."""

    counts: str | Sequence[int]
    code: int

    def decode(self, size: Size) -> np.ndarray:
        counts = _expand(self.counts) if isinstance(self.counts, str) else list(self.counts)
        if sum(counts) != size[0] * size[1] or min(counts) < 0:
            raise UserError("A run-length mask does not fit the image's size. Export the annotations again.")
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size[::-1]).T


@dataclass(frozen=True)
class Shapes(Mask):
    """Later shapes cover earlier ones, on a background of 0. A pixel's centre decides its shape."""

    shapes: Sequence[Polygon | Runs]
    relative: bool = False
    """Whether coordinates are fractions of the image's sides."""

    @cached_property
    def _bounds(self) -> np.ndarray:
        everywhere = (-np.inf, -np.inf, np.inf, np.inf)
        rows = [
            bounds_of(shape.rings[0]) if isinstance(shape, Polygon) else everywhere for shape in self.shapes
        ]
        return np.array(rows, float).reshape(-1, 4)

    def read(self, size: Size, window: Window | None) -> Codes:
        top, left, height, width = window or (0, 0, *size)
        y, x = size if self.relative else (1, 1)
        x0, y0, x1, y1 = (self._bounds * (x, y, x, y)).T
        near = np.flatnonzero((x1 >= left) & (x0 <= left + width) & (y1 >= top) & (y0 <= top + height))
        values = np.zeros((height, width), np.int32)
        grid = Affine.scale(1 / x, 1 / y) @ Affine.translation(left, top)
        for _, group in groupby((self.shapes[index] for index in near.tolist()), key=type):
            polygons = []
            for shape in group:
                if isinstance(shape, Runs):
                    values[crop(shape.decode(size), window)] = shape.code
                else:
                    closed = [[*ring, ring[0]] for ring in shape.rings]
                    polygons.append(({"type": "Polygon", "coordinates": closed}, shape.code))
            if polygons:
                rasterize(polygons, out=values, transform=grid, skip_invalid=False)
        return Codes(values)


def bounds_of(ring: Ring) -> tuple[float, float, float, float]:
    xs, ys = [point[0] for point in ring], [point[1] for point in ring]
    return min(xs), min(ys), max(xs), max(ys)


def points_of(flat: Sequence[float]) -> Ring:
    """x, y, x, y, ... as pairs."""
    if len(flat) % 2:
        raise UserError("A polygon has an odd number of coordinates. Export the annotations again.")
    return [(float(x), float(y)) for x, y in zip(flat[::2], flat[1::2], strict=True)]


def _expand(text: str) -> list[int]:
    """COCO's compressed counts: signed numbers in 5-bit groups, each relative to the last but one."""
    counts: list[int] = []
    value = shift = 0
    for character in text.encode():
        group = character - 48
        value |= (group & 0x1F) << shift
        shift += 5
        if not group & 0x20:
            if group & 0x10:
                value -= 1 << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
