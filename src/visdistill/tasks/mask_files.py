"""Saving predicted masks."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image
from rasterio.windows import Window as RasterWindow

from visdistill.data.images import ImageItem
from visdistill.errors import UserError
from visdistill.files import atomic
from visdistill.tasks.task import Piece
from visdistill.tasks.tiling import BLOCK_MULTIPLE

_GDAL_CACHE_BYTES = 2**26
"""By default GDAL holds written tiles until they fill a twentieth of the machine's memory."""


def mask_path(item: ImageItem, out: Path) -> Path:
    return (out / item.name).with_suffix(".png" if item.profile is None else ".tif")


def write_mask(item: ImageItem, pieces: Iterable[Piece], values: list[int], out: Path) -> None:
    """Writes one image's pieces as `values[class]`, with the type's largest value at nodata pixels."""
    dtype = next(
        kind
        for kind in map(np.dtype, ("uint8", "uint16", "int32"))
        if np.iinfo(kind).min <= min(values) and max(*values, len(values)) <= np.iinfo(kind).max
    )
    nodata = next(value for value in range(np.iinfo(dtype).max, -1, -1) if value not in values)
    # IGNORE is -1, so it looks up the last entry.
    table = np.array([*values, nodata], dtype)
    blocks = ((piece.window, table.take(piece.prediction.numpy())) for piece in pieces)
    height, width = item.size
    if item.profile is None:
        if dtype == np.int32:
            raise UserError(
                f"A PNG cannot hold the values {min(values)} to {max(values)}. Leave out --label-ids."
            )
        mask = np.empty(item.size, dtype)
        for (top, left, rows, columns), block in blocks:
            mask[top : top + rows, left : left + columns] = block
        with atomic(mask_path(item, out), durable=False) as path:
            Image.fromarray(mask).save(path, compress_type=zlib.Z_RLE)  # Suits masks, and is the quickest.
        return
    layout = {
        "tiled": True,
        "blockxsize": BLOCK_MULTIPLE,
        "blockysize": BLOCK_MULTIPLE,
        "compress": "deflate",
    }
    with (
        rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES),
        atomic(mask_path(item, out)) as path,
        rasterio.open(
            path,
            "w",
            "GTiff",
            width,
            height,
            1,
            dtype=dtype,
            nodata=nodata,
            bigtiff="if_safer",
            **layout,
            **item.profile,
        ) as raster,
    ):
        for (top, left, rows, columns), block in blocks:
            raster.write(block, 1, window=RasterWindow(left, top, columns, rows))
