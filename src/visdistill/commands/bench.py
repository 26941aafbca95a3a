"""Timing ONNX files on this device. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from visdistill.aliases import Size
from visdistill.deploy import stopwatch
from visdistill.errors import UserError


def bench(
    *files: str | Path,
    provider: str = "cpu",
    threads: int | None = None,
    size: str | int | Size | None = None,
    batch: int | None = None,
    seconds: float = 3,
) -> list[dict[str, Any]]:
    """Latency and peak memory of each file, which need not be one of ours. They are timed in turns.

    `size` is height and width. `seconds` is the time to spend on each file.
    """
    try:
        return stopwatch.measure(files, provider, threads, size, batch, seconds)
    except stopwatch.BenchError as error:
        raise UserError(str(error)) from error
