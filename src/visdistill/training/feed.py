"""Bringing each step's batches to the loop, ahead of time if there are workers."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from visdistill import ranks
from visdistill.data.views.batch import Batch
from visdistill.training.batches import Batches
from visdistill.workers import made_ahead


class Feed:
    def __init__(self, steps: Iterator[list[Batch]]) -> None:
        self._steps = steps
        self.waited = 0.0
        """Seconds that the last step waited for its batches."""

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> list[Batch]:
        started = time.monotonic()
        parts = next(self._steps)
        self.waited = time.monotonic() - started
        return parts


@contextmanager
def feeding(batches: Batches, steps: range, parts: int, workers: int, device: torch.device) -> Iterator[Feed]:
    """One pass over all the steps, so workers start once."""
    own_parts = partial(_own_parts, batches, parts, ranks.shard(range(parts)))
    with made_ahead(own_parts, steps, workers, pinned=device.type == "cuda") as made:
        yield Feed(made)


def _own_parts(batches: Batches, parts: int, own: Sequence[int], step: int) -> list[Batch]:
    """Step s is the batches from s·parts on, of which each process takes its stretch."""
    return [batches[step * parts + part] for part in own]
