"""The item that every format's images become."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from visdistill.data.catalog import Item, Sample
from visdistill.data.draft import Entry, Label
from visdistill.data.reading.header import FileError, Header, Pixels, crop
from visdistill.data.reading.masks import Codes, Mask
from visdistill.data.reading.objects import Objects, as_tensors
from visdistill.data.reading.pictures import turn_upright
from visdistill.structures import IGNORE, Boxes, Size, Window

_UNSEEN = -2


def unlabelled_sample(read: Pixels, channels: tuple[int, ...], eight_bit: bool) -> Sample:
    """Picks the channels, and fills missing pixels with the mean of the real ones around them."""
    pixels, valid = read
    pixels = np.ascontiguousarray(pixels[list(channels)])
    valid = None if valid is None or valid.all() else valid
    if not eight_bit:
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
    if valid is None:
        return Sample(torch.from_numpy(pixels))
    for band in pixels:
        band[~valid] = band.mean(where=valid, dtype=np.float64) if valid.any() else 0
    return Sample(torch.from_numpy(pixels), valid=torch.from_numpy(np.ascontiguousarray(valid)))


def read_mask(mask: Mask, size: Size, window: Window | None, orientation: int) -> Codes:
    """The stored values under a window of the upright image. `orientation` is the turn they still need."""
    if orientation == 1:
        return mask.read(size, window)
    stored = mask.read(size[::-1] if orientation >= 5 else size, None)
    return replace(stored, values=crop(turn_upright(stored.values, orientation), window))


@dataclass(eq=False)
class CheckedItem(Item):
    name: str
    size: Size
    fingerprint: str
    entry: Entry = field(repr=False)
    header: Header = field(repr=False)
    channels: tuple[int, ...]
    nodata: float | None
    label_orientation: int
    indices: Mapping = field(repr=False)
    """The class index of each mask value or class name in the label."""

    def read(self, window: Window | None = None) -> Sample:
        image, label = self.entry.open()
        sample = unlabelled_sample(
            image.read(self.header, window, self.nodata), self.channels, self.header.eight_bit
        )
        return Sample(sample.image, self._target(label, window, sample.valid), sample.valid)

    def _target(
        self, label: Label, window: Window | None, valid: torch.Tensor | None
    ) -> torch.Tensor | Boxes | int | None:
        if isinstance(label, Objects):
            return as_tensors(label.fitted(self.size, self.label_orientation)[0], self.indices, window)
        if not isinstance(label, Mask):
            return None if label is None else self.indices[label]
        mask = self._classes(read_mask(label, self.size, window, self.label_orientation).values)
        if valid is not None:
            mask[~valid.numpy()] = IGNORE
        if mask.min() == _UNSEEN:
            raise FileError(
                self.entry.label_file or self.name, "It has changed since it was checked. Start again."
            )
        return torch.from_numpy(np.ascontiguousarray(mask))

    def _classes(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8:
            table = np.full(256, _UNSEEN, np.int16)
            known = [value for value in self.indices if 0 <= value < 256]
            table[known] = [self.indices[value] for value in known]
            return table.take(values)
        codes, classes = np.array(sorted(self.indices.items()) or [(0, _UNSEEN)]).T
        places = np.searchsorted(codes, values).clip(max=len(codes) - 1)
        return np.where(codes[places] == values, classes.astype(np.int16)[places], np.int16(_UNSEEN))
