"""Whether a student learns as well from the cache as from the live teacher, over several seeds.

Repeat the command to continue it. Fails if the cache costs more than 0.5 points, or 1.5 of mAP.
"""

import argparse
import statistics
import sys
from pathlib import Path

from machine import print_table

import visdistill
from visdistill.data.opening import open_data


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("teacher", help="a trained model, as for `distill`")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=float, help="default: that of `distill`")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings of `distill`")
    arguments = parser.parse_args()
    task = open_data(arguments.data).task
    cache, limit = "warp" if task == "segmentation" else "views", 1.5 if task == "detection" else 0.5
    options = {"teacher": arguments.teacher, "epochs": arguments.epochs, "cache_dir": arguments.out / "cache"}
    options |= dict(setting.split("=", 1) for setting in arguments.set)

    def score(seed: int, mode: str) -> float:
        out = arguments.out / f"{mode}-{seed}"
        return (
            visdistill.distill(arguments.data, out, **options, seed=seed, cache=mode).models["student"].score
        )

    scores = {seed: [score(seed, "off"), score(seed, cache)] for seed in range(arguments.seeds)}
    live, cached = (statistics.mean(column) for column in zip(*scores.values(), strict=True))
    print_table(
        ["seed", "live", f"`{cache}` cache", "difference"],
        (
            [seed, f"{a:.1f}", f"{b:.1f}", f"{b - a:+.1f}"]
            for seed, (a, b) in (scores | {"mean": [live, cached]}).items()
        ),
    )
    return cached >= live - limit


if __name__ == "__main__":
    sys.exit(0 if main() else "The cached student is too far behind the live one.")
