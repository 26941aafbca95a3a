"""What is known of an image before its pixels are decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from affine import Affine

from visdistill.errors import UserError
from visdistill.structures import Size, Window

Pixels: TypeAlias = tuple[np.ndarray, np.ndarray | None]
"""C×H×W values, and H×W bool that is false at nodata pixels (`None` if there are none)."""

RGB = ("red", "green", "blue")
GREY = ("grey",)


@dataclass(frozen=True, slots=True)
class Header:
    size: Size
    """Upright, after any EXIF rotation."""
    bands: tuple[str, ...]
    eight_bit: bool
    driver: Literal["GTiff", "JP2OpenJPEG", "PNG"] | None = None
    """The GDAL driver that reads it by windows. `None` for an image that is decoded whole."""
    orientation: int = 1
    named: bool = False
    """Whether the band names are the file's own, rather than assumed from their number."""
    transparent: bool = False
    """Whether the file has a further, last band that only marks missing pixels."""
    floating: bool = False
    block: Size | None = None
    crs: str | None = None
    transform: tuple[float, ...] | None = None

    @property
    def is_scene(self) -> bool:
        return self.driver in ("GTiff", "JP2OpenJPEG")

    @property
    def affine(self) -> Affine:
        """From pixel to map coordinates."""
        return Affine(*self.transform) if self.transform else Affine.identity()

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """Least x and y, then greatest x and y, on the map."""
        xs, ys = zip(
            *(self.affine @ (x, y) for x in (0, self.size[1]) for y in (0, self.size[0])), strict=True
        )
        return min(xs), min(ys), max(xs), max(ys)


def usual_bands(count: int) -> tuple[str, ...]:
    known = {1: GREY, 3: RGB, 4: (*RGB, "nir")}
    return known.get(count) or tuple(f"b{number}" for number in range(1, count + 1))


def crop(array: np.ndarray, window: Window | None) -> np.ndarray:
    if window is None:
        return array
    return array[..., window.top : window.top + window.height, window.left : window.left + window.width]


def finite(pixels: np.ndarray) -> np.ndarray | None:
    """C×H×W to H×W bool, or `None` where the type has no NaN. The ends of float32 stand for nodata too."""
    return (np.abs(pixels) < np.float32(3.4e38)).all(axis=0) if pixels.dtype.kind == "f" else None


class FileError(UserError):
    """A fault of one file, which the check lists among the others."""

    def __init__(self, file: str, message: str) -> None:
        super().__init__(file, message)
        self.file, self.message = file, message

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Turns whatever a decoder raises into an error that names the file."""
    try:
        yield
    except (FileError, MemoryError):
        raise
    except UserError as error:
        raise FileError(file, str(error)) from None
    # Decoders of damaged files raise nearly every kind of exception.
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error.__cause__ or error)
        remedy = "Mend or replace it, or list it under `exclude` in the dataset YAML."
        raise FileError(file, f"It cannot be read ({cause.rstrip('.')}). {remedy}") from error
