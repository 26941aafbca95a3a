"""What classification and detection share: the model sees each image whole, stretched to one size."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from visdistill.data.catalog import Item, Sample
from visdistill.data.images import ImageItem
from visdistill.data.views.geometry import resize_image
from visdistill.models.card import ModelCard
from visdistill.structures import Size, Window
from visdistill.tasks.reading import image_bytes, in_batches, in_threads
from visdistill.tasks.sizes import scaled
from visdistill.tasks.task import Piece, Predictor, Task

_SPARE_DETAIL = 1.25
"""Images are held a little larger than a view, for zooming in; much larger would alias."""


class WholeImageTask(Task):
    file_name: str
    """The one file that holds all predictions."""

    @abstractmethod
    def answer(self, predictor: Predictor, images: Tensor, sizes: list[Size]) -> Iterable[Any]:
        """One prediction for each of B×C×H×W images that were stretched from `sizes`."""

    def working_size(self, size: Size, view: Size, max_side: int | None) -> Size:
        height, width = scaled(view, _SPARE_DETAIL)
        return min(size[0], height), min(size[1], width)

    def example(self, item: Item, card: ModelCard) -> Tensor:
        return resize_image(item.read().image, card.input_size)[None].float()

    def files(self, items: list[ImageItem], out: Path) -> list[Path]:
        return [out / self.file_name]

    def predict(self, predictor: Predictor, items: Iterable[Item]) -> Iterator[Piece]:
        size = predictor.card.input_size

        def read(item: Item) -> tuple[Item, Sample, Tensor]:
            sample = item.read()
            return item, sample, resize_image(sample.image, size)

        ready = in_threads(read, items, lambda item: image_bytes(item, predictor.card))
        for batch in in_batches(ready, lambda _: size):
            images = torch.stack([image for _, _, image in batch])
            answers = self.answer(predictor, images, [item.size for item, _, _ in batch])
            for (item, sample, _), answer in zip(batch, answers, strict=True):
                yield Piece(item, Window(0, 0, *item.size), sample, answer)
