"""How fast the check reads: CamVid-sized pairs a second, and the time for each file as their number grows.

Run `python benchmarks/check.py`. It prints a Markdown table, and fails below 300 pairs a second or if
100,000 files take over 1.5 times as long each as 10,000. All files are generated, and are in the page cache.
"""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from visdistill.data.opening import open_data

LEAST_PAIRS_A_SECOND, MOST_GROWTH = 300, 1.5
DISTINCT_PAIRS = 50


def encoded_pair(seed: int, height: int, width: int) -> tuple[bytes, bytes]:
    """A JPEG of shapes and grain, which compresses like a photo, and a PNG mask of 11 classes."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((width, height))
    grainy = np.asarray(smooth) + random.normal(0, 8, (height, width, 3))
    image, mask = io.BytesIO(), io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(image, "JPEG", quality=80)
    Image.fromarray(np.asarray(smooth)[..., 0] // 24).save(mask, "PNG")
    return image.getvalue(), mask.getvalue()


def write_pairs(root: Path, count: int, height: int, width: int) -> None:
    """With no validation split, so that making one is timed too."""
    pairs = [encoded_pair(seed, height, width) for seed in range(DISTINCT_PAIRS)]
    for kind, folder, suffix in ((0, "images", "jpg"), (1, "masks", "png")):
        (root / folder).mkdir(parents=True)
        for index in range(count):
            (root / folder / f"{index}.{suffix}").write_bytes(pairs[index % DISTINCT_PAIRS][kind])


def seconds_to_check(root: Path, memo: Path, count: int) -> float:
    started = time.perf_counter()
    catalog = open_data(root, memo=memo)
    seconds = time.perf_counter() - started
    if sum(map(len, catalog.splits.values())) != count:
        sys.exit(f"Not every pair was read: {catalog.problems[:3]}")
    return seconds


def main() -> None:
    rates = []
    print("| files | size | seconds | pairs a second | seconds when unchanged |\n|---|---|---|---|---|")
    for count, height, width in ((1000, 360, 480), (5000, 16, 16), (50_000, 16, 16)):
        with tempfile.TemporaryDirectory() as scratch:
            root, memo = Path(scratch, "data"), Path(scratch, "memo")
            write_pairs(root, count, height, width)
            first, again = (seconds_to_check(root, memo, count) for _ in range(2))
        rates.append(count / first)
        print(
            f"| {2 * count:,} | {width}×{height} | {first:.1f} | {rates[-1]:,.0f} | {again:.1f} |", flush=True
        )
    growth = rates[1] / rates[2]
    print(f"\nAmong 100,000 files, each takes {growth:.2f} times as long as among 10,000.")
    if rates[0] < LEAST_PAIRS_A_SECOND or growth > MOST_GROWTH:
        sys.exit("The check is too slow.")


if __name__ == "__main__":
    main()
