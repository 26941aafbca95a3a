"""The teacher sees each image once, whole. Its maps then follow every crop, flip and paste of the labels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from visdistill.console import track
from visdistill.data.views.batch import Batch, Origin
from visdistill.data.views.pool import Pool
from visdistill.distillation.cache.store import Store, bytes_a_row
from visdistill.structures import Signals, Size


class WarpCache:
    mode = "warp"

    def __init__(self, store: Store, pool: Pool, view: Size, example: Signals) -> None:
        """`example` is the live teacher's answer for a batch of views; cached maps get its shapes."""
        self._store, self._pool = store, pool
        self._grids = {name: (maps.shape[2], maps.shape[3]) for name, maps in example.items()}
        self.views = sum(map(math.prod, pool.sizes)) / math.prod(view)
        """The teacher's work, in views."""
        self.bytes = round(self.views * bytes_a_row(example))

    def fill(self, teach: Callable[[Tensor], Signals]) -> None:
        for index in track(range(len(self._pool)), "Teacher cache", len(self._pool)):
            if not self._store.has(key := self._key(index)):
                self._store.save(key, teach(self._pool[index].image[None].float()))

    def signals(self, batch: Batch) -> Signals:
        parts = [self._follow(origin) for origin in batch.origins]
        return {name: torch.cat([part[name] for part in parts]) for name in self._grids}

    def _follow(self, origin: Origin) -> Signals:
        rows = list(
            zip((self._store.load(self._key(i)) for i in origin.indices), origin.placements, strict=True)
        )
        placed = {
            name: torch.stack([placement.resample(whole[name][0], grid) for whole, placement in rows])
            for name, grid in self._grids.items()
        }
        return {name: origin.mix.apply(maps) if origin.mix else maps for name, maps in placed.items()}

    def _key(self, index: int) -> str:
        item = self._pool.items[index]
        return f"image {item.name} {item.fingerprint} {self._pool.sizes[index]}"
