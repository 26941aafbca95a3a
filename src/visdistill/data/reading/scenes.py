"""TIFF, JPEG 2000 and 16-bit colour PNG, through rasterio: any depth, any bands, a window at a time."""

import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning
from rasterio.windows import Window as RasterioWindow

from visdistill.data.limits import check_scene
from visdistill.data.reading.header import RGB, Header, Pixels, finite, usual_bands
from visdistill.data.reading.sidecars import own_pages, require_own_overviews, require_plain_sidecars
from visdistill.errors import UserError
from visdistill.structures import Size, Window

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)

# Band arithmetic and conversions keep this value, but lose the tag that says what it means.
_USUAL_NODATA = -9999
_SYNONYMS = {
    "r": "red",
    "g": "green",
    "b": "blue",
    "gray": "grey",
    "near_infrared": "nir",
    "nearinfrared": "nir",
}


def band_name(text: str) -> str:
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    return _SYNONYMS.get(name, name)


def driver_for(path: str) -> Any:
    """The GDAL driver that a file's first bytes call for, or `None` if Pillow reads it without loss."""
    with Path(path).open("rb") as file:
        start = file.read(26)
    if start[:2] in (b"II", b"MM"):
        return "GTiff"
    if start[4:8] == b"jP  ":
        return "JP2OpenJPEG"
    sixteen_bit_colour = start[1:4] == b"PNG" and start[24:] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")
    return "PNG" if sixteen_bit_colour else None


def open_scene(path: str, driver: str | None) -> Any:
    # Naming the driver keeps out VRT and other formats that point to further files or to the network.
    # Listing the folder at every open would make a folder of tiles take quadratic time.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
        scene = rasterio.open(path, driver=driver)
    require_own_overviews(scene)
    return scene


def scene_header(path: str, driver: Any) -> Header:
    require_plain_sidecars(path)
    with ExitStack() as stack:
        pages = _open_pages(stack, path, driver)
        scene = pages[0]
        count = scene.count * len(pages)
        check_scene(scene.shape, count)
        if "complex" in scene.dtypes[0]:
            raise UserError("Its values are complex numbers. Save their amplitude instead.")
        transparent = _last_band_is_transparency(scene)
        count -= transparent
        names = tuple(band_name(text or "") for text in scene.descriptions[:count])
        named = count > 1 and all(names) and len(set(names)) == count
        colours = tuple(meaning.name for meaning in scene.colorinterp[:3])
        if not named:
            names = RGB if has_palette(scene) else usual_bands(count)
        if not named and count >= 3 and sorted(colours) == sorted(RGB):
            names = (*colours, *names[3:])
        return Header(
            size=scene.shape,
            bands=names,
            eight_bit=scene.dtypes[0] == "uint8",
            floating=scene.dtypes[0].startswith("float"),
            driver=driver,
            named=named,
            transparent=transparent,
            block=scene.block_shapes[0],
            crs=scene.crs.to_wkt() if scene.crs else None,
            transform=None if scene.transform.is_identity else tuple(scene.transform)[:6],
        )


def stacked_header(headers: Sequence[Header], names: tuple[str, ...]) -> Header:
    """The header of a scene that is one file a band, on the grid of its finest band."""
    finest = max(headers, key=lambda header: header.size)
    for name, header in zip(names, headers, strict=True):
        if len(header.bands) != 1 or header.driver != finest.driver:
            raise UserError(f"The file of band {name} must hold one band, in the same format as the others.")
        gap = np.abs(np.subtract(header.bounds, finest.bounds)).max()
        if header.crs != finest.crs or gap > abs(finest.affine.determinant) ** 0.5 / 2:
            raise UserError(f"Band {name} covers another area than the other bands. Warp them to one grid.")
    return replace(finest, bands=names, named=True, eight_bit=all(header.eight_bit for header in headers))


def read_scene(paths: Sequence[str], header: Header, window: Window | None, nodata: float | None) -> Pixels:
    bands, blank, checks = [], [], []
    for path in paths:
        with ExitStack() as stack:
            for scene in _open_pages(stack, path, header.driver):
                part = window_of(scene, header.size, window)
                pixels = scene.read(**part)
                if header.transparent:
                    checks.append(pixels[-1] > 0 if header.is_scene else None)
                    pixels = pixels[:-1]
                elif scene.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                    checks.append(scene.read_masks(1, **part) > 0)
                missing = scene.nodata if nodata is None else nodata
                if missing is None and pixels.dtype.kind in "if" and pixels.itemsize > 1:
                    missing = _USUAL_NODATA
                if missing is not None:
                    blank.append((missing, pixels == missing))
                bands.append(palette_of(scene).T[:, pixels[0]] if has_palette(scene) else pixels)
    pixels = np.concatenate(bands) if len(bands) > 1 else bands[0]
    if blank:
        checks.append(~missing_pixels(np.concatenate([equal for _, equal in blank]), blank[0][0]))
    masks = [check for check in (*checks, finite(pixels)) if check is not None]
    return pixels, np.logical_and.reduce(masks) if masks else None


def missing_pixels(equal: np.ndarray, nodata: float) -> np.ndarray:
    """C×H×W matches of the nodata value to H×W. One band of a real pixel may be 0 or 255, but not -9999."""
    return np.asarray(equal.all(axis=0) if nodata in (0, 255) else equal.any(axis=0))


def window_of(scene: Any, size: Size, window: Window | None) -> dict[str, Any]:
    """Arguments for `read`. A band that is coarser than `size` has its pixels repeated."""
    top, left, height, width = window or (0, 0, *size)
    y, x = scene.height / size[0], scene.width / size[1]
    return {"window": RasterioWindow(left * x, top * y, width * x, height * y), "out_shape": (height, width)}


def _open_pages(stack: ExitStack, path: str, driver: str | None) -> list[Any]:
    """The file itself or, where scientific software has put one band on each page, its pages."""
    scene = stack.enter_context(open_scene(path, driver))
    if scene.count > 1 or not (names := own_pages(scene)):
        return [scene]
    check_scene(scene.shape, len(names))
    pages = [stack.enter_context(open_scene(name, driver)) for name in names]
    return [page for page in pages if page.shape == scene.shape and page.count == 1]


def has_palette(scene: Any) -> bool:
    return bool(scene.colorinterp[0] == ColorInterp.palette and scene.dtypes[0] == "uint8")


def palette_of(scene: Any) -> np.ndarray:
    """N×3: red, green and blue of each index."""
    palette = scene.colormap(1)
    return np.array([palette[index][:3] for index in range(len(palette))], np.uint8)


def _last_band_is_transparency(scene: Any) -> bool:
    """Writers tag any fourth band as alpha, so the tag is believed only if the band is just on or off."""
    if scene.colorinterp[-1] != ColorInterp.alpha or scene.count == 1:
        return False
    if scene.driver == "PNG":
        return True
    opaque = False
    rows = max(1, min(scene.height, 2**18 // scene.width))
    for top in sorted({(scene.height - rows) * fifth // 4 for fifth in range(5)}):
        values = scene.read(scene.count, window=RasterioWindow(0, top, scene.width, rows))
        if not np.isin(values, (0, 65535 if scene.dtypes[0] == "uint16" else 255)).all():
            return False
        opaque = opaque or bool(values.any())
    return opaque
