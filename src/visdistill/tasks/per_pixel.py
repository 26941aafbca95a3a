"""Predicting a mask: of a whole image, or block by block for a scene."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from visdistill.data.catalog import Item, Sample
from visdistill.data.images import ImageItem
from visdistill.data.views.geometry import resize_image, resize_map
from visdistill.errors import UserError
from visdistill.models.card import ModelCard
from visdistill.models.resizing import resize
from visdistill.structures import IGNORE, Size, Window
from visdistill.tasks import tiling
from visdistill.tasks.logits import probabilities
from visdistill.tasks.mask_files import mask_path, write_mask
from visdistill.tasks.reading import image_by_image, image_bytes, in_batches, in_threads
from visdistill.tasks.sizes import scaled, within
from visdistill.tasks.task import Piece, Predictor, Task

LARGEST_WHOLE_IMAGE = 2048 * 1024
_SMALLEST_TILE = 512


class _Part(NamedTuple):
    """A block with its tiles and the pixels under them, or with no tiles a whole image."""

    item: Item
    block: Window
    tiles: list[Window]
    sample: Sample
    image: Tensor
    """As the network gets it."""


class PerPixelTask(Task):
    def predict(self, predictor: Predictor, items: Iterable[Item]) -> Iterator[Piece]:
        def read(job: tuple[Item, Window, list[Window]]) -> _Part:
            item, block, tiles = job
            sample = item.read(tiling.bounds(tiles) if tiles else None)
            image = (
                sample.image
                if tiles
                else resize_image(sample.image, within(item.size, predictor.card.max_side))
            )
            return _Part(item, block, tiles, sample, image)

        jobs = (
            (item, *job) for item in items for job in _blocks(predictor.card, predictor.window, item.size)
        )
        # Only one block ahead, as that of a scene can take hundreds of megabytes.
        parts = in_threads(
            read, jobs, lambda job: math.inf if job[2] else image_bytes(job[0], predictor.card)
        )
        for batch in in_batches(parts, lambda part: part.item.size):
            for part, (sample, mask) in zip(batch, _masks(predictor, batch), strict=True):
                mask = mask if sample.valid is None else mask.where(sample.valid, IGNORE)
                yield Piece(part.item, part.block, sample, mask)

    def inference_size(self, size: Size, card: ModelCard) -> Size:
        return within(size, card.max_side)

    def example(self, item: Item, card: ModelCard) -> Tensor:
        _, tiles = next(_blocks(card, None, item.size))
        image = item.read(tiles[0] if tiles else None).image
        return resize_image(image, within((image.shape[1], image.shape[2]), card.max_side))[None].float()

    def drawable(self, prediction: Tensor) -> Tensor:
        return prediction

    def files(self, items: list[ImageItem], out: Path) -> list[Path]:
        owners: dict[Path, ImageItem] = {}
        for item in items:
            if (other := owners.setdefault(mask_path(item, out), item)) is not item:
                raise UserError(
                    f"The mask of {item.path} would replace that of {other.path}. Rename one of them."
                )
        return list(owners)

    def write(self, pieces: Iterable[Piece], predictor: Predictor, out: Path, label_ids: bool) -> None:
        values = predictor.class_ids if label_ids else list(range(len(predictor.classes)))

        def write_one(item: Item, parts: Iterable[Piece]) -> tuple[()]:
            assert isinstance(item, ImageItem)
            write_mask(item, parts, values, out)
            return ()

        list(image_by_image(write_one, pieces))


def _blocks(card: ModelCard, window: Size | None, size: Size) -> Iterator[tuple[Window, list[Window]]]:
    """The blocks of an image, each with its tiles; no tiles for an image that is held whole."""
    # The limits are on what the network works on, which for a guide is the enlarged image.
    zoom = card.options.get("magnification", 1)
    fits = math.prod(size) * zoom**2 <= LARGEST_WHOLE_IMAGE
    if within(size, card.max_side) != size or (fits and not window):
        yield Window(0, 0, *size), []
        return
    least = round(_SMALLEST_TILE / zoom)
    tile = window or (max(card.input_size[0], least), max(card.input_size[1], least))
    for block in tiling.blocks(size, len(card.classes) + 2 * len(card.bands)):
        yield block, tiling.tiles_over(block, size, tile)


def _masks(predictor: Predictor, batch: list[_Part]) -> Iterator[tuple[Sample, Tensor]]:
    """For parts of images of one size: what lies under each block, and its mask."""
    if batch[0].tiles:
        for _, block, tiles, sample, image in batch:
            region = tiling.bounds(tiles)
            mask = _best(tiling.cut(tiling.blend(predictor, image, tiles), region, block))
            yield tiling.cut_sample(sample, region, block), mask
    else:
        for part, votes in zip(
            batch, _votes(predictor, torch.stack([part.image for part in batch])), strict=True
        ):
            yield part.sample, _enlarged_best(votes, part.item.size)


def _votes(predictor: Predictor, images: Tensor) -> Iterable[Tensor]:
    """K×H×W for each of B×C×H×W whole images."""
    size = images.shape[2], images.shape[3]
    if predictor.window:
        tiles = tiling.tiles_over(Window(0, 0, *size), size, predictor.window)
        return (tiling.blend(predictor, image, tiles) for image in images)
    if predictor.flip or predictor.scales != (1,):
        return probabilities(predictor, images)
    return predictor.run(images)


def _enlarged_best(votes: Tensor, size: Size) -> Tensor:
    working = votes.shape[1], votes.shape[2]
    # Enlarging the votes gives smooth outlines, but for a large photo they would not fit in memory.
    smooth = scaled(size, min(1, math.sqrt(LARGEST_WHOLE_IMAGE / math.prod(size))))
    mask = _best(resize(votes[None], max(working, smooth))[0])
    return mask if mask.shape == size else resize_map(mask, size)


def _best(votes: Tensor) -> Tensor:
    # On a CPU `max` is several times as fast as `argmax` along an outer axis.
    return votes.max(dim=0).indices.short().cpu()
