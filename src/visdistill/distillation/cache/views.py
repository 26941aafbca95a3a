"""The teacher's exact answer for a fixed set of augmented batches, which training then repeats."""

import hashlib
from collections.abc import Callable

from torch import Tensor

from visdistill.data.views.batch import Batch
from visdistill.distillation.cache.store import Question, Store
from visdistill.structures import Signals


class ViewsCache:
    mode = "views"

    def __init__(self, store: Store, view: Callable[[int], Batch], count: int, example: Signals) -> None:
        """`view(i)` draws the same batch every time; `example` is the teacher's answer for one of them."""
        self._store, self._view, self._count = store, view, count
        self.views = count * len(next(iter(example.values())))
        self.bytes = self.views * store.bytes_a_row(example)

    def fill(self, teach: Callable[[Tensor], Signals], workers: int = 0) -> None:
        """`workers` must be those of training: the last bit of a pixel can depend on who draws the view."""
        self._store.fill(self._count, self._missing, teach, workers)

    def _missing(self, index: int) -> Question | None:
        images = self._view(index).images
        return None if self._store.has(key := _key(images)) else (key, images)

    def signals(self, batch: Batch) -> Signals:
        with self._store.open(_key(batch.images)) as entry:
            return {name: entry.read(name) for name in self._store.signals}


def _key(images: Tensor) -> str:
    # Keyed by the very pixels, an entry cannot outlive a change of image, augmentation, partner or mix.
    return f"views {tuple(images.shape)} {hashlib.sha256(images.contiguous().numpy().data).hexdigest()}"
