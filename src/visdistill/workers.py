"""Worker processes that prepare a loop's inputs ahead of it."""

import io
import multiprocessing
import os
import pickle
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from visdistill.errors import UserError
from visdistill.faults import Fault
from visdistill.stopping import STOP_SIGNALS

T = TypeVar("T")

_DEAD_WORKER = re.compile(r"DataLoader worker \(pid|Pin memory thread exited")
_FEWEST_SHARED_BYTES = 2**14
"""A shared tensor holds a file open. A detector's batches have hundreds of small ones waiting."""


@contextmanager
def made_ahead(
    make: Callable[[int], T], indices: Sequence[int], workers: int, pinned: bool = False
) -> Iterator[Iterator[T]]:
    """`map(make, indices)`, with each worker two results ahead. `make` must not keep what it returns."""
    if not workers:
        yield map(make, indices)
        return
    loader = DataLoader(
        _Work(make),
        batch_size=None,
        sampler=indices,
        collate_fn=_packed,
        num_workers=workers,
        pin_memory=pinned,
        worker_init_fn=_last_as_long_as_the_parent,
        generator=torch.Generator(),  # Otherwise the loader draws from the stream that dropout uses.
    )
    try:
        loaded: Any = iter(loader)
        try:
            yield _received(loaded)
        finally:
            loaded._shutdown_workers()  # Now, as a traceback would keep them alive, and they ignore SIGTERM.
    except RuntimeError as error:  # torch raises it from a signal handler, wherever the loop then is.
        if _DEAD_WORKER.search(str(error)):
            raise _dead_worker() from error
        raise


@dataclass
class _Work(Dataset):
    make: Callable[[int], Any]

    def __getitem__(self, index: int) -> Any:
        try:
            return self.make(index)
        except UserError as error:
            return error  # The loader would bury its message in a worker's traceback.

    def __getstate__(self) -> bytes:
        # A spawned worker would otherwise get one open file for each tensor that a pool holds.
        return pickle.dumps(self.make)

    def __setstate__(self, state: bytes) -> None:
        self.make = pickle.loads(state)


def _packed(result: Any) -> tuple[bytes, list[Tensor]]:
    """Its large tensors apart from the rest, where the loader finds and pins them."""
    packer = _Packer(stream := io.BytesIO())
    packer.large = []
    packer.dump(result)
    return stream.getvalue(), packer.large


class _Packer(pickle.Pickler):
    large: list[Tensor]

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if value.nbytes < _FEWEST_SHARED_BYTES:
            return value.numpy()
        # Left to the queue's own thread, a failure would lose the result, and the loop would wait forever.
        self.large.append(value.share_memory_())
        return len(self.large) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, large: list[Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self.large = large

    def persistent_load(self, stored: Any) -> Tensor:
        return self.large[stored] if isinstance(stored, int) else torch.from_numpy(stored)


def _received(loaded: Iterator[tuple[bytes, list[Tensor]]]) -> Iterator[Any]:
    try:
        for parcel in loaded:
            if isinstance(result := _Unpacker(*parcel).load(), UserError):
                raise result
            yield result
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        if str(error).startswith("Caught "):  # By a worker that lives.
            raise
        raise _dead_worker() from error  # It died while handing over a result.


def _dead_worker() -> Fault:
    return Fault(
        "A loader worker died, most often for lack of memory or of room in /dev/shm. What was saved is "
        "intact: repeat the command with fewer --workers, or 0, and it continues. On macOS and Windows, a "
        'script must also start training under `if __name__ == "__main__":`.'
    )


def _last_as_long_as_the_parent(_: int) -> None:
    # Stop signals reach every process of a job, and the loop needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """torch's own ending waits for a queue that nobody empties, and the worker would stay for good."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
