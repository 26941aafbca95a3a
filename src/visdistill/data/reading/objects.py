"""Boxes as annotation files give them, and the mending of bad ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from visdistill.structures import IGNORE, Boxes, Size, Window

_ROUNDING_PIXELS = 1.0


class Box(NamedTuple):
    name: str
    xyxy: tuple[float, float, float, float]
    crowd: bool = False
    difficult: bool = False
    area: float | None = None


@dataclass(frozen=True, slots=True)
class Objects:
    boxes: Sequence[Box]
    relative: bool = False
    """Whether coordinates are fractions of the image's sides."""

    def fitted(self, size: Size, orientation: int = 1) -> tuple[list[Box], list[str]]:
        """The usable boxes in pixels of the upright image, and a phrase for each faulty one.

        `orientation` is the EXIF rotation that the boxes still have to follow.
        """
        height, width = size[::-1] if orientation >= 5 else size
        y, x = (height, width) if self.relative else (1, 1)
        kept, faults = [], []
        for box in self.boxes:
            given = x0, y0, x1, y1 = box.xyxy[0] * x, box.xyxy[1] * y, box.xyxy[2] * x, box.xyxy[3] * y
            inside = max(x0, 0.0), max(y0, 0.0), min(x1, width), min(y1, height)
            fault = None
            if not all(map(math.isfinite, given)):
                fault = "is not a number and is left out"
            elif x1 < x0 or y1 < y0:
                fault = "is inverted and is left out"
            elif x1 == x0 or y1 == y0:
                fault = "has zero area and is left out"
            elif inside[2] <= inside[0] or inside[3] <= inside[1]:
                fault = "lies outside the image and is left out"
            else:
                kept.append(box._replace(xyxy=_turned(inside, size, orientation)))
                if max(-x0, -y0, x1 - width, y1 - height) > _ROUNDING_PIXELS:
                    fault = "reaches outside the image and is clipped"
            if fault:
                faults.append(f"the {box.name!r} box ({x0:g}, {y0:g}) to ({x1:g}, {y1:g}) {fault}")
        return kept, faults


def _turned(xyxy: tuple[float, ...], size: Size, orientation: int) -> tuple[float, float, float, float]:
    x0, y0, x1, y1 = xyxy
    if orientation >= 5:
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (2, 3, 6, 7):
        x0, x1 = size[1] - x1, size[1] - x0
    if orientation in (3, 4, 7, 8):
        y0, y1 = size[0] - y1, size[0] - y0
    return x0, y0, x1, y1


def as_tensors(boxes: Sequence[Box], indices: Mapping[str, int], window: Window | None) -> Boxes:
    """The boxes of known classes; with a window, those of which at least a quarter shows in it."""
    boxes = [box for box in boxes if indices.get(box.name, IGNORE) != IGNORE]
    xyxy = torch.tensor([box.xyxy for box in boxes], dtype=torch.float32).reshape(-1, 4)
    whole = (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
    if window is not None:
        xyxy = xyxy - torch.tensor([window.left, window.top] * 2)
        xyxy = xyxy.clamp(min=0).minimum(torch.tensor([window.width, window.height] * 2))
    shown = (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
    keep = (shown > 0) & (shown >= whole / 4)
    stated = torch.tensor([box.area or 0.0 for box in boxes], dtype=torch.float32)
    return Boxes(
        xyxy=xyxy[keep],
        labels=torch.tensor([indices[box.name] for box in boxes], dtype=torch.int64)[keep],
        crowd=torch.tensor([box.crowd for box in boxes], dtype=torch.bool)[keep],
        difficult=torch.tensor([box.difficult for box in boxes], dtype=torch.bool)[keep],
        areas=torch.where(stated > 0, stated * (shown / whole), shown)[keep],
    )
