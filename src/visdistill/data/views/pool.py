"""Training images at their working size, decoded once while memory allows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from visdistill.data.catalog import Item, Sample
from visdistill.data.views.geometry import resize_sample
from visdistill.structures import Size


class Pool:
    def __init__(
        self, items: list[Item], working_size: Callable[[Size], Size], memory_bytes: int, copies: int = 1
    ) -> None:
        """So many `copies` of it, in as many processes, stay within `memory_bytes` together."""
        self.items = items
        self.sizes = [working_size(item.size) for item in items]
        self._memory_bytes, self._room = memory_bytes, memory_bytes // copies
        self._kept: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self.items)

    def preload(self, threads: int) -> None:
        """Before a fork, whose processes then share one copy that has all the memory."""
        self._room = self._memory_bytes - sum(map(_bytes, self._kept.values()))
        with ThreadPoolExecutor(threads) as readers:
            for start in range(0, len(self), threads):
                if self._room <= 0:
                    break
                indices = range(start, min(start + threads, len(self)))
                missing = [index for index in indices if index not in self._kept]
                for index, sample in zip(missing, readers.map(self._read, missing), strict=True):
                    self._keep(index, sample)

    def release(self) -> None:
        """Frees the memory, for the next model's pool."""
        self._kept.clear()

    def __getitem__(self, index: int) -> Sample:
        if index in self._kept:
            return self._kept[index]
        self._keep(index, sample := self._read(index))
        return sample

    def _read(self, index: int) -> Sample:
        return resize_sample(self.items[index].read(), self.sizes[index])

    def _keep(self, index: int, sample: Sample) -> None:
        # Shuffled epochs would defeat any eviction rule, so the first images to arrive simply stay.
        self._room -= _bytes(sample)
        if self._room >= 0:
            self._kept[index] = sample


def _bytes(sample: Sample) -> int:
    return sample.image.nbytes + 3 * sample.image[0].numel()
