"""Training images at their working size, decoded once while memory allows."""

from collections.abc import Callable

from visdistill.data.catalog import Item, Sample
from visdistill.data.views.geometry import resize_sample
from visdistill.structures import Size


class Pool:
    def __init__(self, items: list[Item], working_size: Callable[[Size], Size], memory_bytes: int) -> None:
        self.items = items
        self.sizes = [working_size(item.size) for item in items]
        self._room = memory_bytes
        self._kept: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self.items)

    def release(self) -> None:
        """Frees the memory, for the next model's pool."""
        self._kept.clear()

    def __getitem__(self, index: int) -> Sample:
        if index in self._kept:
            return self._kept[index]
        sample = resize_sample(self.items[index].read(), self.sizes[index])
        # Shuffled epochs would defeat any eviction rule, so the first images to arrive simply stay.
        self._room -= sample.image.nbytes + 3 * sample.image[0].numel()
        if self._room >= 0:
            self._kept[index] = sample
        return sample
