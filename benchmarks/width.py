"""Every command on a small generated input and on ten times as much: `python benchmarks/width.py [IMAGES]`.

The networks are tiny, so that all around them shows. Fails if time or memory grows faster than the input,
or if `--help` is slow.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from machine import hardware, peak_gib, print_table

import visdistill

GROWTH, HELP_SECONDS = 10, 0.5
NOISE = 1.2
FIXED_INPUT = ("bench", "layers", "recipes")
Call = tuple[list[Any], dict[str, Any]]


def calls(data: Path, out: Path, images: int) -> dict[str, Call]:
    """In an order in which each finds what it needs."""
    brief = {"epochs": 1, "size": "64x96", "device": "cpu"}
    taught = {"teacher": out / "train", "student": "tiny", **brief}
    frames, student = data / "images" / "train", out / "distill"
    return {
        "check": ([data], {"out": out / "check"}),
        "train": ([data], {"out": out / "train", "model": "tiny_wide", **brief}),
        "distill": ([data], {"out": student, **taught}),
        "compare": ([data], {"out": out / "compare", "recipes": "segmentation,cwd", **taught}),
        "run": ([data], {"out": out / "run", **taught, "teacher": "tiny_wide"}),
        "eval": ([student, data], {}),
        "predict": ([student, frames], {"out": out / "predict"}),
        "export": ([student], {"data": data, "out": out / "export"}),
        "report": ([out / "run"], {}),
        "animate": ([out / "run", frames], {"out": out / "film.gif", "max_frames": images}),
        "bench": ([out / "export" / "model.onnx"], {"seconds": 1}),
        "layers": (["tiny", "tiny_wide"], {"task": "segmentation"}),
        "recipes": ([], {}),
    }


def by_command_line(name: str, call: Call) -> tuple[float, float]:
    """Seconds and peak GiB of the whole process."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in call[1].items()]
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        command = [sys.executable, "-m", "visdistill", name, *call[0], *flags]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{log.read()}\nvisdistill {name} failed.")
    return time.perf_counter() - started, peak_gib(usage)


def by_python(name: str, call: Call) -> tuple[float, float]:
    """The same for the function alone, in a new process that has imported the package."""
    return in_new_process(_timed, name, call)


def _timed(name: str, call: Call) -> tuple[float, float]:
    function = getattr(visdistill, name)
    with Path(os.devnull).open("w") as sys.stderr:
        started = time.perf_counter()
        function(*call[0], **call[1])
    sys.stderr = sys.__stderr__
    return time.perf_counter() - started, peak_gib()


def _generate(data: Path, images: int) -> None:
    from visdistill.data.synthetic import write_demo_data

    write_demo_data("segmentation", data, labelled=images, unlabelled=0, val=images // 4, size=(96, 128))


def in_new_process(function: Any, *arguments: Any) -> Any:
    """This process stays small, as a child's peak memory starts from its parent's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["visdistill.commands.run"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


def main(scratch: Path, images: int) -> bool:
    sizes = (images, GROWTH * images)
    print(f"{in_new_process(hardware)}; {sizes[0]} → {sizes[1]} training images.\n")
    found: dict[str, dict[Any, list[tuple[float, float]]]] = {}
    for count in sizes:
        in_new_process(_generate, data := scratch / f"data {count}", count)
        for way in (by_command_line, by_python):
            for name, call in calls(data, scratch / f"{way.__name__} {count}", count).items():
                if count == images or name not in FIXED_INPUT:
                    found.setdefault(name, {}).setdefault(way, []).append(way(name, call))

    rows, growths = [], []
    for name, ways in found.items():
        columns = [values for measured in ways.values() for values in zip(*measured, strict=True)]
        growths.append(max(values[-1] / values[0] for values in columns))
        cells = [" → ".join(f"{value:.2f}" for value in values) for values in columns]
        rows.append([f"`{name}`", *cells, "" if name in FIXED_INPUT else f"{growths[-1]:.1f}×"])
    print_table(["command", "command line, s", "peak GiB", "Python, s", "peak GiB", "largest growth"], rows)
    helping = statistics.median(by_command_line("--help", ([], {}))[0] for _ in range(5))
    print(f"`--help` takes {helping:.2f} s.")
    return max(growths) <= NOISE * GROWTH and helping < HELP_SECONDS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        within_limits = main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 24)
    sys.exit(0 if within_limits else "A command grows faster than its input, or --help is slow.")
