"""Images without labels, for prediction."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rasterio.crs import CRS

from visdistill.data.catalog import Item, Sample
from visdistill.data.checking.bands import channels_for
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.files import File, absolute, walk
from visdistill.data.items import unlabelled_sample
from visdistill.data.reading.header import GREY, RGB, FileError, Header, blaming
from visdistill.errors import UserError
from visdistill.structures import Size, Window


class _Neighbours:
    """The images that were found together."""

    def __init__(self, files: list[File]) -> None:
        self.files = files

    @cached_property
    def in_colour(self) -> bool:
        for file in self.files:
            try:
                if file.source.header().bands == RGB:
                    return True
            except FileError:
                continue
        return False


class ImageItem(Item):
    """An image file that is not opened until it is asked about. An unreadable one raises `UserError` then."""

    def __init__(self, file: File, bands: Sequence[str] | None, neighbours: _Neighbours) -> None:
        self.name, self.path = file.name, Path(file.path)
        self._source, self._wanted, self._neighbours = file.source, bands, neighbours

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

    @cached_property
    def bands(self) -> list[str]:
        own = self._header.bands
        return list(self._wanted or (RGB if own == GREY and self._neighbours.in_colour else own))

    @property
    def eight_bit(self) -> bool:
        return self._header.eight_bit

    @property
    def profile(self) -> dict[str, Any] | None:
        """`crs` and `transform`, as rasterio takes them, if the file is georeferenced."""
        header = self._header
        if header.crs is None and header.transform is None:
            return None
        return {"crs": CRS.from_wkt(header.crs) if header.crs else None, "transform": header.affine}

    def read(self, window: Window | None = None) -> Sample:
        with blaming(str(self.path)):
            channels = channels_for(self._header, self.bands)
        return unlabelled_sample(self._source.read(self._header, window, None), channels, self.eight_bit)


def find_images(path: Path | str, bands: Sequence[str] | None = None) -> list[ImageItem]:
    """The image at `path`, or those below it. With `bands`, each gives these, in this order."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give an image, or a folder of images.")
    if path.is_dir():
        files = join_bands([file for file in walk(path) if file.is_image])
    else:
        files = [File(absolute(path), path.name)]
    if not files:
        raise UserError(f"{path} holds no JPEG, PNG, TIFF or other images. Give a folder that does.")
    neighbours = _Neighbours(files)
    return [ImageItem(file, bands, neighbours) for file in files]
