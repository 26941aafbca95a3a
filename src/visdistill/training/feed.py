"""Bringing each step's batches to the loop, ahead of time if there are workers."""

import pickle
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from visdistill import ranks
from visdistill.data.views.batch import Batch
from visdistill.errors import UserError
from visdistill.faults import Fault
from visdistill.training.batches import Batches
from visdistill.training.stopping import STOP_SIGNALS

_DEAD_WORKER = re.compile(r"DataLoader worker \(pid|Pin memory thread exited")


@dataclass
class _Steps(Dataset):
    """Step s is the batches from s·parts on, of which each process takes its stretch."""

    batches: Batches
    parts: int
    own: list[int]

    def __getitem__(self, step: int) -> list[dict[str, Any]] | UserError:
        try:
            # As dicts, since the loader pins what it finds in those, and looks into no dataclass.
            return [vars(self.batches[step * self.parts + part]) for part in self.own]
        except UserError as error:
            return error  # The loader would bury its message in a worker's traceback.

    def __getstate__(self) -> bytes:
        # A spawned worker would otherwise get one open file for each tensor that the pool holds.
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class Feed:
    def __init__(self, loaded: Iterator[list[dict[str, Any]] | UserError]) -> None:
        self._loaded = loaded
        self.waited = 0.0
        """Seconds that the last step waited for its batches."""

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> list[Batch]:
        started = time.monotonic()
        try:
            parts = next(self._loaded)
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            if not hasattr(self._loaded, "_workers") or str(error).startswith("Caught "):
                raise
            raise _dead_worker() from error  # It died while handing over a batch.
        self.waited = time.monotonic() - started
        if isinstance(parts, UserError):
            raise parts
        return [Batch(**fields) for fields in parts]


@contextmanager
def feeding(batches: Batches, steps: range, parts: int, workers: int, device: torch.device) -> Iterator[Feed]:
    """One pass over all the steps, so workers start once and each stays two steps ahead."""
    loader = DataLoader(
        _Steps(batches, parts, list(ranks.shard(range(parts)))),
        batch_size=None,
        sampler=steps,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_outlive_stop_signals,
        generator=torch.Generator(),  # Otherwise the loader draws from the stream that dropout uses.
    )
    try:
        loaded: Any = iter(loader)
        try:
            yield Feed(loaded)
        finally:
            if workers:  # Now, as a traceback would keep them alive, and they ignore SIGTERM.
                loaded._shutdown_workers()
    except RuntimeError as error:  # torch raises it from a signal handler, wherever the loop then is.
        if _DEAD_WORKER.search(str(error)):
            raise _dead_worker() from error
        raise


def _dead_worker() -> Fault:
    return Fault(
        "A loader worker died, most often for lack of memory or of room in /dev/shm. What was saved is "
        "intact: repeat the command with fewer --workers, or 0, and it continues. On macOS and Windows, a "
        'script must also start training under `if __name__ == "__main__":`.'
    )


def _unchanged(parts: Any) -> Any:
    return parts


def _outlive_stop_signals(_: int) -> None:
    """These reach every process of a job, and the loop needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
