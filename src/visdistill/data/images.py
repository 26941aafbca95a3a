"""Images without labels, for prediction."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

from rasterio.crs import CRS

from visdistill.data.catalog import Item, Sample
from visdistill.data.checking.bands import Bands
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.files import File, absolute, walk
from visdistill.data.finding.outputs import without_predictions
from visdistill.data.items import unlabelled_sample
from visdistill.data.reading.header import Header, blaming
from visdistill.errors import UserError
from visdistill.structures import Size, Window


class ImageItem(Item):
    """An image file that is not opened until it is asked about. An unreadable one raises `UserError` then."""

    def __init__(self, file: File, bands: Bands | None, nodata: float | None) -> None:
        self.name, self.path = file.name, Path(file.path)
        self._source, self._wanted, self._nodata = file.source, bands, nodata

    @cached_property
    def _header(self) -> Header:
        return self._source.header()

    @cached_property
    def size(self) -> Size:  # type: ignore[override]
        return self._header.size

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        digest = hashlib.sha256()
        for path in self._source.paths:
            with blaming(path), Path(path).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]

    @property
    def bands(self) -> list[str]:
        return self._bands.names

    @cached_property
    def _bands(self) -> Bands:
        return self._wanted or Bands(
            list(self._header.bands), list(self._header.bands), self._header.eight_bit
        )

    @property
    def profile(self) -> dict[str, Any] | None:
        """`crs` and `transform`, as rasterio takes them, if the file is georeferenced."""
        header = self._header
        if header.crs is None and header.transform is None:
            return None
        return {"crs": CRS.from_wkt(header.crs) if header.crs else None, "transform": header.affine}

    def read(self, window: Window | None = None) -> Sample:
        with blaming(str(self.path)):
            channels = self._bands.channels(self._header)
        pixels = self._source.read(self._header, window, self._nodata)
        return unlabelled_sample(pixels, channels, self._bands.eight_bit)


def find_images(path: Path | str, bands: Bands | None = None, nodata: float | None = None) -> list[ImageItem]:
    """The image at `path`, or those below it. `bands` and `nodata` read them as a model learned them."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give an image, or a folder of images.")
    files = photos_in(path) if path.is_dir() else [File(absolute(path), path.name)]
    return [ImageItem(file, bands, nodata) for file in files]


def photos_in(folder: Path) -> list[File]:
    images = [file for file in walk(folder) if file.is_image]
    if not images:
        raise UserError(f"{folder} holds no images. Give a folder of JPEG, PNG, TIFF or other images.")
    if not (photos := without_predictions(images)):
        raise UserError(f"{folder} holds nothing but earlier predictions. Give the images themselves.")
    return join_bands(photos)
