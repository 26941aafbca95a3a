"""Masks as they are stored, before their values are mapped to classes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image
from rasterio.enums import MaskFlags

from visdistill.data.reading.header import Header, blaming, crop
from visdistill.data.reading.pictures import open_picture, orientation_of, turn_upright
from visdistill.data.reading.scenes import driver_for, has_palette, open_scene, palette_of, window_of
from visdistill.data.reading.sources import file_header, stamp
from visdistill.errors import UserError
from visdistill.structures import IGNORE, Size, Window

WHITE = 0xFFFFFF


@dataclass(frozen=True, slots=True)
class Codes:
    values: np.ndarray
    """H×W integers."""
    in_colour: bool = False
    """Whether the values are colours, as 0xRRGGBB. Black and white have their transparency above that."""
    palette: list[int] | None = None
    """Red, green and blue of each index, in one run."""
    nodata: float | None = None


class Mask(ABC):
    @abstractmethod
    def read(self, size: Size, window: Window | None) -> Codes:
        """`size` is that of the whole mask."""

    def header(self) -> Header | None:
        """`None` if it is drawn at whatever size its image has."""
        return None

    def stamp(self) -> str:
        """Changes when the mask does."""
        return repr(self)


@dataclass(frozen=True)
class MaskFile(Mask):
    path: str

    def header(self) -> Header:
        return file_header(self.path)

    def stamp(self) -> str:
        return stamp(self.path)

    def read(self, size: Size, window: Window | None) -> Codes:
        with blaming(self.path):
            if driver := driver_for(self.path):
                with open_scene(self.path, driver) as scene:
                    return _scene_codes(scene, window_of(scene, size, window))
            if window is None:
                return _decode(self.path)
            codes = _decode_for_windows(self.path, self.stamp())
            return replace(codes, values=crop(codes.values, window))


@dataclass(frozen=True)
class MaskArray(Mask):
    codes: Codes

    def header(self) -> Header:
        height, width = self.codes.values.shape
        return Header((height, width), (), eight_bit=True)

    def read(self, size: Size, window: Window | None) -> Codes:
        return replace(self.codes, values=crop(self.codes.values, window))


def picture_codes(picture: Image.Image) -> Codes:
    if picture.mode == "P":
        return Codes(np.asarray(picture), palette=picture.getpalette())
    if picture.mode == "1":
        picture = picture.convert("L")
    return array_codes(np.moveaxis(np.atleast_3d(np.asarray(picture)), -1, 0))


def array_codes(bands: np.ndarray) -> Codes:
    """C×H×W: one band of values or three of colour, either perhaps with transparency."""
    if len(bands) > 4 or (len(bands) > 1 and bands.dtype != np.uint8):
        raise UserError(
            f"It has {len(bands)} bands of {bands.dtype}. "
            "A mask needs one band of class values, or 8-bit colours."
        )
    if len(bands) > 1:
        red, green, blue = (bands[:3] if len(bands) > 2 else bands[[0, 0, 0]]).astype(np.int32)
        colours = red << 16 | green << 8 | blue
        if len(bands) != 3 and (alpha := bands[-1]).min() < 255:
            # Painting programs leave any colour under transparent pixels.
            colours *= alpha > 0
            colours = colours | ((255 - alpha.astype(np.int64)) << 24) * np.isin(colours, (0, WHITE))
        return Codes(colours, in_colour=True)
    values = bands[0]
    if values.dtype.kind == "f":
        # NaN and the huge negative numbers that stand for nodata have no integer form.
        values = np.where(np.abs(values) < 2**31, values, IGNORE)
        if (values != np.round(values)).any():
            raise UserError("It holds fractions, not class values. Resample masks by nearest neighbour only.")
        values = values.astype(np.int32)
    return Codes(values.astype(np.uint8) if values.dtype == bool else values)


def opacity(colours: Any) -> Any:
    """From 0 to 255, of one colour code or an array of them."""
    return 255 - (colours >> 24)


def _scene_codes(scene: Any, part: dict[str, Any]) -> Codes:
    if scene.subdatasets and len(file_header(scene.name).bands) > scene.count:
        raise UserError(
            "It is a stack of several masks. Save each page, and its image, as a file of its own."
        )
    codes = array_codes(scene.read(**part))
    if codes.in_colour:
        return codes
    if scene.mask_flag_enums[0] == [MaskFlags.per_dataset]:
        return Codes(np.where(scene.read_masks(1, **part) > 0, codes.values.astype(np.int32), IGNORE))
    palette = palette_of(scene).ravel().tolist() if has_palette(scene) else None
    return replace(codes, palette=palette, nodata=scene.nodata)


def _decode(path: str) -> Codes:
    with open_picture(path) as picture:
        orientation = orientation_of(picture)
        codes = picture_codes(picture)
    return replace(codes, values=turn_upright(codes.values, orientation))


@lru_cache(maxsize=4)
def _decode_for_windows(path: str, stamp: str) -> Codes:
    return _decode(path)
