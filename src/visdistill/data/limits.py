"""The largest inputs that are accepted. Sizes and bands are refused from a header, before any decoding."""

from visdistill.errors import UserError
from visdistill.structures import Size

MAX_PICTURE_PIXELS = 250_000_000
"""JPEG, PNG and their like are decoded whole."""
MAX_SCENE_SIDE = 200_000
"""TIFFs are read a window at a time."""
MAX_BANDS = 512
MAX_CLASSES = 32_000
"""Masks are int16."""
MAX_MASK_COLOURS = 4096


def check_scene(size: Size, bands: int) -> None:
    if max(size) > MAX_SCENE_SIDE:
        raise UserError(
            f"It is {size[1]}×{size[0]} pixels, and the limit is {MAX_SCENE_SIDE:,} a side. "
            "Cut it into parts."
        )
    if bands > MAX_BANDS:
        raise UserError(f"It has {bands} bands, and the limit is {MAX_BANDS}. Save only the bands you need.")


def check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise UserError(
            f"There are {count:,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes, not ids or measurements."
        )
