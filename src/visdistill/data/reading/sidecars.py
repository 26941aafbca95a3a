"""Keeping GDAL to the file that it was given. It would open any file or URL that a scene's metadata names."""

import os
import re
from pathlib import Path
from typing import Any

import rasterio

from visdistill.errors import UserError

# Each has a zero byte, at which the search for a text format such as VRT ends.
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_STARTS = {".msk": _TIFF, ".ovr": _TIFF, ".aux": (b"EHFA_HEADER_TAG\0",)}


def require_plain_sidecars(path: str) -> None:
    """GDAL opens the mask and the overviews beside a file with whichever driver takes them."""
    for suffix, starts in _STARTS.items():
        bases = {path, path.rpartition(".")[0]} if suffix == ".aux" else {path}
        names = (base + spelt for base in bases for spelt in (suffix, suffix.upper()))
        for name in filter(os.path.exists, names):
            if not Path(name).is_file() or not _start_of(name).startswith(starts):
                raise UserError(f"{Path(name).name} beside it is not what its name says. Delete that file.")
            if starts is _TIFF:
                require_plain_sidecars(name)
                with rasterio.open(name, driver="GTiff") as sidecar:
                    require_own_overviews(sidecar)


def require_own_overviews(scene: Any) -> None:
    if "OVERVIEW_FILE" in map(str.upper, scene.tags(ns="OVERVIEWS")):
        raise UserError(
            "It names another file as its overviews. Delete its .aux.xml file, or save it again without them."
        )


def own_pages(scene: Any) -> list[str]:
    """Metadata can add any name to the list of a TIFF's pages."""
    page = re.compile(rf"GTIFF_DIR:\d+:{re.escape(scene.name)}")
    return list(filter(page.fullmatch, scene.subdatasets))


def _start_of(name: str) -> bytes:
    with Path(name).open("rb") as file:
        return file.read(16)
