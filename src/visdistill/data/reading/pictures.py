"""JPEG, PNG and their like, through Pillow."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from visdistill.data.limits import MAX_PICTURE_PIXELS
from visdistill.data.reading.header import GREY, RGB, Header, crop
from visdistill.errors import UserError
from visdistill.structures import Window

# Not every format that Pillow knows: some of its readers start other programs.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM", "AVIF")
    if name in Image.registered_extensions().values()
]
_DEEP_MODES = ("I", "I;16", "I;16B", "F")
_GREY_MODES = ("1", "L", "LA", *_DEEP_MODES)
_TOO_LARGE = (
    f"It has more than {MAX_PICTURE_PIXELS:,} pixels, the limit for this format. Save it as a tiled TIFF."
)

# Pillow's own limit is below what a phone camera takes.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PICTURE_PIXELS)


def open_picture(path: str) -> Image.Image:
    try:
        picture = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise UserError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UserError(
            "It is empty, damaged or in a format that is not read, such as HEIC. "
            "Save it again as JPEG, PNG or TIFF, or remove it."
        ) from None
    if picture.width * picture.height > MAX_PICTURE_PIXELS:
        picture.close()
        raise UserError(_TOO_LARGE)
    return picture


def orientation_of(picture: Image.Image) -> int:
    # Asking a PNG that has no EXIF block would decode it.
    orientation = (
        picture.getexif().get(ExifTags.Base.Orientation)
        if picture.format != "PNG" or "exif" in picture.info
        else 1
    )
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def turn_upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to the last two axes."""
    if orientation >= 5:
        array = array.swapaxes(-1, -2)
    if orientation in (2, 3, 6, 7):
        array = array[..., ::-1]
    return array[..., ::-1, :] if orientation in (3, 4, 7, 8) else array


def picture_header(path: str) -> Header:
    with open_picture(path) as picture:
        orientation = orientation_of(picture)
        size = picture.size if orientation >= 5 else (picture.height, picture.width)
        bands = GREY if picture.mode in _GREY_MODES else RGB
        return Header(size, bands, picture.mode not in _DEEP_MODES, orientation=orientation)


def picture_pixels(picture: Image.Image) -> np.ndarray:
    """C×H×W, grey or RGB, without transparency."""
    if picture.mode in _DEEP_MODES:
        return np.asarray(picture)[None]
    if picture.mode == "P":
        picture = picture.convert("RGBA")
    mode = "L" if picture.mode in _GREY_MODES else "RGB"
    picture = picture if picture.mode == mode else picture.convert(mode)
    return np.stack([np.asarray(band) for band in picture.split()])


def read_picture(path: str, window: Window | None) -> np.ndarray:
    if window is None:
        return _decode(path)
    return crop(_decode_for_windows(path, Path(path).stat().st_mtime_ns), window)


def _decode(path: str) -> np.ndarray:
    with open_picture(path) as picture:
        orientation = orientation_of(picture)
        return turn_upright(picture_pixels(picture), orientation)


@lru_cache(maxsize=2)
def _decode_for_windows(path: str, modified: int) -> np.ndarray:
    return _decode(path)
