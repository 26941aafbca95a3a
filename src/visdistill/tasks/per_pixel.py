"""Predicting a mask: of a whole image, or block by block for a scene."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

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
from visdistill.tasks.reading import read_ahead
from visdistill.tasks.sizes import scaled, within
from visdistill.tasks.task import Piece, Predictor, Task

_LARGEST_WHOLE_IMAGE = 2048 * 1024
_SMALLEST_TILE = 512


class PerPixelTask(Task):
    def predict(self, predictor: Predictor, items: Iterable[Item]) -> Iterator[Piece]:
        def read(job: tuple[Item, Window, list[Window]]) -> tuple[Item, Window, list[Window], Sample]:
            item, block, tiles = job
            return item, block, tiles, item.read(tiling.bounds(tiles) if tiles else None)

        jobs = (
            (item, *job) for item in items for job in _blocks(predictor.card, predictor.window, item.size)
        )
        # Only one ahead, as a block of a scene can take hundreds of megabytes.
        for item, block, tiles, sample in read_ahead(read, jobs, ahead=1):
            if tiles:
                region = tiling.bounds(tiles)
                mask = _best(tiling.cut(tiling.blend(predictor, sample.image, tiles), region, block))
                sample = tiling.cut_sample(sample, region, block)
            else:
                mask = _predict_whole(predictor, sample.image)
            yield Piece(
                item, block, sample, mask if sample.valid is None else mask.where(sample.valid, IGNORE)
            )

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
        for item, parts in groupby(pieces, lambda piece: piece.item):
            assert isinstance(item, ImageItem)
            write_mask(item, parts, values, out)


def _blocks(card: ModelCard, window: Size | None, size: Size) -> Iterator[tuple[Window, list[Window]]]:
    """The blocks of an image, each with its tiles; no tiles for an image that is held whole."""
    if within(size, card.max_side) != size or (not window and math.prod(size) <= _LARGEST_WHOLE_IMAGE):
        yield Window(0, 0, *size), []
        return
    tile = window or (max(card.input_size[0], _SMALLEST_TILE), max(card.input_size[1], _SMALLEST_TILE))
    for block in tiling.blocks(size, len(card.classes) + 2 * len(card.bands)):
        yield block, tiling.tiles_over(block, size, tile)


def _predict_whole(predictor: Predictor, image: Tensor) -> Tensor:
    size = image.shape[1], image.shape[2]
    working = within(size, predictor.card.max_side)
    image = resize_image(image, working)
    if predictor.window:
        votes = tiling.blend(
            predictor, image, tiling.tiles_over(Window(0, 0, *working), working, predictor.window)
        )
    elif predictor.flip or predictor.scales != (1,):
        votes = probabilities(predictor, image[None].float())[0]
    else:
        votes = predictor.run(image[None].float())[0]
    # Enlarging the votes gives smooth outlines, but for a large photo they would not fit in memory.
    smooth = scaled(size, min(1, math.sqrt(_LARGEST_WHOLE_IMAGE / math.prod(size))))
    mask = _best(resize(votes[None], max(working, smooth))[0])
    return mask if mask.shape == size else resize_map(mask, size)


def _best(votes: Tensor) -> Tensor:
    # On a CPU `max` is several times as fast as `argmax` along an outer axis.
    return votes.max(dim=0).indices.short().cpu()
