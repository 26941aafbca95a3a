"""Keeping a model busy during inference: batches, and threads that decode before it and encode behind it."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice
from typing import TypeVar

import torch

from visdistill.data.catalog import Item
from visdistill.models.card import ModelCard
from visdistill.structures import Size
from visdistill.tasks.task import Piece

T = TypeVar("T")
R = TypeVar("R")

_PIXELS_A_BATCH = 2**19
_IMAGES_A_BATCH = 32
_BYTES_WAITING = 2**27
_MOST_THREADS = 8


def in_threads(work: Callable[[T], R], items: Iterable[T], weigh: Callable[[T], float]) -> Iterator[R]:
    """`map`, working on the next items meanwhile: always on one, and on more while they weigh few bytes."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as threads:
        waiting: deque[tuple[Future[R], float]] = deque()
        for item in items:
            waiting.append((threads.submit(work, item), weigh(item)))
            while len(waiting) > 1 and (
                len(waiting) > _IMAGES_A_BATCH + 1 or sum(size for _, size in waiting) > _BYTES_WAITING
            ):
                yield waiting.popleft()[0].result()
        while waiting:
            yield waiting.popleft()[0].result()


def image_bytes(item: Item, card: ModelCard) -> int:
    return math.prod(item.size) * len(card.bands) * (1 if card.eight_bit else 4)


def image_by_image(
    work: Callable[[Item, Iterable[Piece]], Iterable[R]], pieces: Iterable[Piece]
) -> Iterator[R]:
    """All that `work` yields for each image: in threads, but for a scene, whose blocks must not pile up."""

    def at_once(piece: Piece) -> list[R]:
        return list(work(piece.item, [piece]))

    for whole, run in groupby(pieces, lambda piece: piece.window[2:] == piece.item.size):
        if whole:
            for results in in_threads(at_once, run, lambda piece: piece.sample.image.nbytes):
                yield from results
        else:
            for item, blocks in groupby(run, lambda piece: piece.item):
                yield from work(item, blocks)


def batch_rows(size: Size) -> int:
    return max(1, min(_IMAGES_A_BATCH, _PIXELS_A_BATCH // math.prod(size)))


def in_batches(items: Iterable[T], size_of: Callable[[T], Size]) -> Iterator[list[T]]:
    """Neighbours of one size, in their order."""
    for size, alike in groupby(items, size_of):
        while batch := list(islice(alike, batch_rows(size))):
            yield batch
