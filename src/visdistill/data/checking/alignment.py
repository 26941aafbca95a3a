"""Whether a label lies on its image."""

from rasterio.crs import CRS

from visdistill.data.draft import Entry
from visdistill.data.finding.settings import Settings
from visdistill.data.reading.header import Header
from visdistill.data.reading.masks import Mask
from visdistill.errors import UserError

_TOLERANCE_PIXELS = 0.25


def label_orientation(entry: Entry, image: Header, mask: Mask | None, settings: Settings) -> int:
    """The EXIF turn that the label needs to fit the upright image, 1 for none. Raises if it cannot fit."""
    own = mask.header() if mask else None
    size = own.size if own else entry.stated_size
    turn = image.orientation if settings.labels_on == "stored" and not (own and own.orientation > 1) else 1
    if size is not None and size != (image.size[::-1] if turn >= 5 else image.size):
        if image.orientation < 5 or size not in (image.size, image.size[::-1]):
            raise UserError(
                f"It is made for a size of {size[1]}×{size[0]}, but {entry.name} is "
                f"{image.size[1]}×{image.size[0]}. "
                "Resize or export the labels again, so that they match the image."
            )
        turn = 1 if size == image.size else image.orientation
    if own and own.transform and image.transform:
        _check_grid(entry.name, image, own)
    return turn


def _check_grid(name: str, image: Header, mask: Header) -> None:
    remedy = "Warp it onto the image's grid by nearest neighbour, as `rio warp --like` does."
    if image.crs and mask.crs and image.crs != mask.crs and CRS.from_wkt(image.crs) != CRS.from_wkt(mask.crs):
        raise UserError(f"It is on another grid than {name}: their CRS differ. {remedy}")
    into_image = ~image.affine @ mask.affine
    corners = [(0, 0), (image.size[1], 0), (0, image.size[0])]
    shift = max(abs(a - b) for corner in corners for a, b in zip(into_image @ corner, corner, strict=True))
    if shift > _TOLERANCE_PIXELS:
        raise UserError(f"It is on another grid than {name}, up to {shift:,.1f} pixels away. {remedy}")
