"""Contestants that train in processes of their own, one at a time, so that drift hits all alike."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from machine import peak_gib


class Turn(NamedTuple):
    seconds: float
    steps: int
    waiting: float
    """The seconds between the end of a step and the next one's forward pass."""


@dataclass
class Record:
    steps: int = 0
    """In the whole run."""
    filling: float = 0
    """The seconds that the whole run's cache takes."""
    turns: list[Turn] = field(default_factory=list)
    elapsed: float = 0
    """All the seconds in which it had its turn."""
    finished: bool = False
    peak: float = 0
    setting: str = ""

    @property
    def step(self) -> float:
        return statistics.median(turn.seconds / turn.steps for turn in self.turns)

    @property
    def waiting(self) -> float:
        return statistics.median(turn.waiting / turn.seconds for turn in self.turns)

    @property
    def whole(self) -> float:
        return self.elapsed if self.finished else self.filling + self.steps * self.step


class _Over(BaseException):
    """Ends a training run from within."""


class Clock:
    """A contestant's side. It calls `start` once, then `fed` before and `stepped` after every step."""

    def __init__(self, pipe: Connection, device: str, warm_up: int) -> None:
        self.record = Record()
        self._pipe, self._device, self._uncounted = pipe, device, warm_up

    def start(self, workers: int) -> None:
        # Loader processes work ahead during the others' turns, so the batches that they hold are not counted.
        self._prefetched = 2 * workers
        self._wait_for_turn()

    def fed(self) -> None:
        self._gaps.append((self._last_step, self._mark()))

    def stepped(self) -> None:
        self._steps += 1
        if self._uncounted:
            self._uncounted -= 1
            self._restart_count()
        elif time.perf_counter() - self._counted_from >= self._seconds:
            self._count_turn(self.now())
            self.record.elapsed += self.now() - self._turn_started
            self._wait_for_turn()
        self._last_step, self._last_seconds = self._mark(), time.perf_counter()

    def finish(self) -> None:
        if self._steps:
            self._count_turn(self._last_seconds)
        self.record.elapsed += self.now() - self._turn_started
        self.record.finished = True
        self._send()

    def now(self) -> float:
        if self._device.startswith("cuda"):
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _mark(self) -> Any:
        """A GPU has its own time, as it may still be at work while the host waits for a batch."""
        if not self._device.startswith("cuda"):
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _count_turn(self, end: float) -> None:
        self.now()
        waiting = sum(b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in self._gaps)
        self.record.turns.append(Turn(end - self._counted_from, self._steps, waiting))

    def _send(self) -> None:
        on_gpu = self._device.startswith("cuda")
        self.record.peak = torch.cuda.max_memory_allocated(self._device) / 2**30 if on_gpu else peak_gib()
        self._pipe.send(self.record)

    def _wait_for_turn(self) -> None:
        self._send()
        self._seconds = self._pipe.recv()
        if self._seconds is None:
            raise _Over
        self._uncounted = max(self._uncounted, self._prefetched)
        self._restart_count()
        self._turn_started, self._last_step = self._counted_from, self._mark()

    def _restart_count(self) -> None:
        self._counted_from, self._steps, self._gaps = self.now(), 0, []


def race(
    entrants: dict[str, Callable[[Clock], None]],
    device: str,
    rounds: int | None,
    seconds: float,
    warm_up: int,
) -> dict[str, Record]:
    """Each turn lasts at least `seconds`. With no `rounds`, everyone trains to the end."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, train in entrants.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_enter, args=(train, theirs, device, warm_up)))
        processes[-1].start()
        theirs.close()
    try:
        records = {name: pipe.recv() for name, pipe in pipes.items()}
        for done in range(sys.maxsize if rounds is None else rounds):
            if not (running := [name for name, record in records.items() if not record.finished]):
                break
            print(f"Round {done + 1}", file=sys.stderr)
            for name in running:
                pipes[name].send(seconds)
                records[name] = pipes[name].recv()
        for name, record in records.items():
            if not record.finished:
                pipes[name].send(None)
    except EOFError:
        for process in processes:
            process.kill()
        sys.exit("A contestant failed.")
    for process in processes:
        process.join()
    return records


def _enter(train: Callable[[Clock], None], pipe: Connection, device: str, warm_up: int) -> None:
    if sys.platform == "linux":
        # A spawned process would spawn its loaders too, which is not how either tool runs on Linux.
        multiprocessing.set_start_method("fork", force=True)
    clock = Clock(pipe, device, warm_up)
    try:
        train(clock)
    except _Over:
        return
    clock.finish()
