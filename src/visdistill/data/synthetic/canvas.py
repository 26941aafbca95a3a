"""A picture and its labels, painted together so that they cannot disagree."""

from collections.abc import Sequence
from random import Random
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from visdistill.data.drawing import Colour
from visdistill.structures import Size

Shape = Literal["box", "oval", "polygon"]

# Pillow draws no soft edges, so we paint large and shrink.
_OVERSAMPLING = 2


class Canvas:
    """Lengths are in picture heights: y runs from 0 to 1, and x from 0 to `width`."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.width = size[1] / size[0]
        self.kinds: list[str] = []
        """What each region is, in painting order."""
        self._picture = Image.new("RGB", (size[1] * _OVERSAMPLING, size[0] * _OVERSAMPLING))
        self._regions = Image.new("L", self._picture.size)
        self._pens = ImageDraw.Draw(self._picture), ImageDraw.Draw(self._regions)

    def begin(self, kind: str) -> None:
        """Everything painted from now on belongs to a new region."""
        self.kinds.append(kind)

    def paint(self, shape: Shape, points: Sequence[float], colour: Colour) -> None:
        """`points` is x, y, x, y ...: a polygon's corners, or two opposite corners of a box or an oval."""
        pixels = [value * self._picture.height for value in points]
        if shape != "polygon":
            xs, ys = pixels[::2], pixels[1::2]
            pixels = [min(xs), min(ys), max(xs), max(ys)]
        inks: tuple[Colour | int, ...] = (colour, len(self.kinds) - 1)
        for pen, ink in zip(self._pens, inks, strict=True):
            {"box": pen.rectangle, "oval": pen.ellipse, "polygon": pen.polygon}[shape](pixels, fill=ink)

    def regions(self) -> np.ndarray:
        """H×W indices into `kinds`."""
        return np.asarray(self._regions)[::_OVERSAMPLING, ::_OVERSAMPLING]

    def photograph(self, rng: Random) -> Image.Image:
        """The picture under a random light, with patchy shade, haze and sensor noise."""
        height, width = self.size
        noise = np.random.default_rng(rng.getrandbits(64))
        patches = Image.fromarray(noise.normal(1, 0.08, (3, 4)).astype(np.float32))
        shade = np.asarray(patches.resize((width, height), Image.Resampling.BICUBIC))[..., None]
        warmth, haze = rng.uniform(-0.12, 0.12), rng.uniform(0, 0.2)
        light = rng.uniform(0.75, 1.1) * np.array([1 + warmth, 1, 1 - warmth], np.float32)
        pixels = np.asarray(self._picture.reduce(_OVERSAMPLING)) * shade * light * (1 - haze) + 200 * haze
        pixels += rng.uniform(1, 5) * noise.standard_normal((height, width, 1), np.float32)
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
