"""The teacher sees each image once, whole. Its maps then follow every crop, flip and paste of the labels."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from visdistill.data.views.batch import Batch, Origin
from visdistill.data.views.geometry import Placement
from visdistill.data.views.pool import Pool
from visdistill.distillation.cache.store import Question, Store
from visdistill.structures import Signals, Size


class WarpCache:
    mode = "warp"

    def __init__(self, store: Store, pool: Pool, view: Size, example: Signals) -> None:
        """`example` is the live teacher's answer for a batch of views; cached maps get its shapes."""
        self._store, self._pool = store, pool
        self._grids = {name: (maps.shape[2], maps.shape[3]) for name, maps in example.items()}
        self.views = sum(map(math.prod, pool.sizes)) / math.prod(view)
        """The teacher's work, in views."""
        self.bytes = round(self.views * store.bytes_a_row(example))

    def fill(self, teach: Callable[[Tensor], Signals], workers: int = 0) -> None:
        def by_rows(image: Tensor) -> Signals:
            """h×C×w, so that a crop is one stretch of the file."""
            return {name: maps[0].transpose(0, 1) for name, maps in teach(image).items()}

        self._store.fill(len(self._pool), self._missing, by_rows, workers)

    def _missing(self, index: int) -> Question | None:
        if self._store.has(key := self._key(index)):
            return None
        return key, self._pool[index].image[None].to(torch.float32, copy=True)

    def signals(self, batch: Batch) -> Signals:
        parts = [self._follow(origin) for origin in batch.origins]
        return {name: torch.cat([part[name] for part in parts]) for name in self._grids}

    def _follow(self, origin: Origin) -> Signals:
        rows = [self._view(*row) for row in zip(origin.indices, origin.placements, strict=True)]
        placed = {name: torch.stack([row[name] for row in rows]) for name in self._grids}
        return {name: origin.mix.apply(maps) if origin.mix else maps for name, maps in placed.items()}

    def _view(self, index: int, placement: Placement) -> Signals:
        view = {}
        with self._store.open(self._key(index)) as entry:
            for name, grid in self._grids.items():
                shape = entry.shape(name)
                rows, columns, within = _window(placement, np.array([shape[-1], shape[0]]))
                view[name] = within.resample(entry.read(name, rows, columns).transpose(0, 1), grid)
        return view

    def _key(self, index: int) -> str:
        item = self._pool.items[index]
        return f"image {item.name} {item.fingerprint} {self._pool.sizes[index]}"


def _window(placement: Placement, extent: np.ndarray) -> tuple[slice, slice, Placement]:
    """The rows and columns that a view touches in a map of this width and height, and its place in them."""
    cells = placement.matrix * extent[:, None] / 2
    centre, reach = cells[:, 2] + extent / 2, np.abs(cells[:, :2]).sum(axis=1) + 2
    first = (centre - reach).clip(0, extent - 1).astype(int)
    last = (centre + reach).clip(first + 1, extent).astype(int)
    cells[:, 2] = centre - (first + last) / 2
    return slice(first[1], last[1]), slice(first[0], last[0]), Placement(2 * cells / (last - first)[:, None])
