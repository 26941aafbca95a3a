"""Time and peak memory of each loss, forward and backward, for one 512×1024 image with 19 classes.

Run `python benchmarks/losses.py`. It prints a Markdown table for the CPU, and one for CUDA if there is a GPU,
and fails if a loss is over its memory limit.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from machine import hardware
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from visdistill import losses

HEIGHT, WIDTH, CLASSES = 512, 1024, 19
STRIDE, CHANNELS = 8, 256
MIB = 2**20
FULL, LOGITS, ROWS, FEATURES = "full logits", "logits", "rows", "features"
SHAPES = {
    FULL: (1, CLASSES, HEIGHT, WIDTH),
    LOGITS: (1, CLASSES, HEIGHT // STRIDE, WIDTH // STRIDE),
    ROWS: (HEIGHT * WIDTH // STRIDE**2, CLASSES),
    FEATURES: (1, CHANNELS, HEIGHT // STRIDE, WIDTH // STRIDE),
}

Loss = Callable[[Tensor, Tensor], Tensor]


def street() -> tuple[Tensor, Tensor]:
    """1×H×W labels of a street (skyline, trees, road, pavements, poles, cars, people) and its n×4 boxes."""
    y, x = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
    horizon = HEIGHT // 2
    labels = torch.where(y < torch.randint(30, 170, (8,))[x * 8 // WIDTH], 10, 2)
    for centre in torch.randint(WIDTH, (4,)):
        labels[(x - centre) ** 2 + (y - 170) ** 2 < 70**2] = 8
    labels[y > horizon] = 1
    labels[(x - WIDTH // 2).abs() < 2.2 * (y - horizon)] = 0
    boxes = []
    for label, count, height, width in [(5, 8, 200, 6), (13, 7, 70, 130), (11, 6, 80, 26), (7, 4, 26, 26)]:
        for _ in range(count):
            left, bottom = int(torch.randint(WIDTH - width, ())), int(torch.randint(horizon, 380, ()))
            labels[bottom - height : bottom, left : left + width] = label
            boxes.append([left, bottom - height, left + width, bottom])
    labels[-24:] = 255
    return labels[None], torch.tensor(boxes, dtype=torch.float32)


def cases(labels: Tensor, boxes: Tensor) -> list[tuple[str, str, Loss]]:
    """Name, input and call. Every loss has its default settings."""
    device = labels.device
    row_labels = labels[0, ::STRIDE, ::STRIDE].flatten()
    iou, band = torch.rand(len(row_labels), device=device), torch.rand(1, 1, HEIGHT, WIDTH, device=device)
    sets = [[index, index + 1] for index in range(0, CLASSES - 1, 2)]
    critic = losses.Critic(CLASSES).to(device)
    generator, fgd = losses.MGDGenerator(CHANNELS).to(device), losses.FGD(CHANNELS, CHANNELS).to(device)

    def sinkhorn(s: Tensor, t: Tensor, distance: str = "squared") -> Tensor:
        return losses.sinkhorn_attention(s, s, t, t, distance=distance)

    dense = {
        "pixel_kd": partial(losses.pixel_kd, temperature=2.0),
        "edge_kd": partial(losses.edge_kd, labels=labels),
        "cwd": losses.cwd,
        "dist": losses.dist,
        "seg_ce": lambda s, t: losses.seg_ce(s, labels),
    }
    by_input: dict[str, dict[str, Loss]] = {
        FULL: {**dense, "pairwise": losses.pairwise, "sinkhorn_attention": sinkhorn},
        LOGITS: {
            **dense,
            "holistic_student": partial(losses.holistic_student, critic=critic),
            "holistic": partial(losses.holistic, critic=critic),
            "critic_hinge": partial(losses.critic_hinge, critic=critic),
        },
        ROWS: {
            "kd": losses.kd,
            "kd_total": partial(losses.kd_total, labels=row_labels),
            "mixup_kd": lambda s, t: losses.mixup_kd(s, t, row_labels, row_labels.flip(0), 0.3),
            "logit_std": losses.logit_std,
            "dkd": partial(losses.dkd, labels=row_labels),
            "grouped_kd": partial(losses.grouped_kd, groups=[index // 4 for index in range(CLASSES)]),
            "mapped_kd": partial(losses.mapped_kd, student_sets=sets, teacher_sets=sets),
            "roi_kd": partial(losses.roi_kd, iou=iou),
            "binary_kd": losses.binary_kd,
        },
        FEATURES: {
            **{
                name: getattr(losses, name)
                for name in ("hint", "at", "gram", "orthogonality", "l2_ssim", "cwd", "pkd", "spectral")
            },
            "multi_hint, 3 stages": lambda s, t: losses.multi_hint([s] * 3, [t] * 3),
            "csn_kl, 4 branches": lambda s, t: losses.csn_kl([s] * 4, [t] * 4),
            "pairwise": losses.pairwise,
            "sinkhorn_attention": sinkhorn,
            "sinkhorn_attention, wasserstein": partial(sinkhorn, distance="wasserstein"),
            "nir": lambda s, t: losses.nir(s, band),
            "mgd": partial(losses.mgd, generator=generator),
            "fgd": lambda s, t: fgd(s, t, [boxes], (HEIGHT, WIDTH)),
        },
    }
    return [(name, kind, call) for kind, calls in by_input.items() for name, call in calls.items()]


def peak_bytes(step: Callable[[], None], device: str) -> int:
    """The most tensor memory held at once during `step`, above what was held before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = [e for e in json.loads(trace.read_text())["traceEvents"] if e.get("name") == "[memory]"]
    changes = [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]
    return int(torch.tensor(changes).cumsum(0).max())


def median_seconds(step: Callable[[], None]) -> float:
    """At least three runs, and more of a quick loss."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.3:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def forward_and_backward(call: Loss, student: Tensor, teacher: Tensor) -> None:
    call(student.detach().requires_grad_(), teacher).backward()
    if student.is_cuda:
        torch.cuda.synchronize()


def report(device: str) -> bool:
    """Print one device's table. True if the memory limits hold."""
    torch.manual_seed(0)
    labels, boxes = (x.to(device) for x in street())
    print(f"{hardware(device)}; fp32, channels last.\n")
    print("| loss | input | shape | ms | peak MiB |\n| --- | --- | --- | ---: | ---: |")
    inputs = {kind: torch.randn(2, *shape, device=device).unbind() for kind, shape in SHAPES.items()}
    for kind in (FULL, LOGITS, FEATURES):
        inputs[kind] = tuple(x.contiguous(memory_format=torch.channels_last) for x in inputs[kind])
    peaks = {}
    for name, kind, call in cases(labels, boxes):
        step = partial(forward_and_backward, call, *inputs[kind])
        step()
        peaks[name, kind] = peak = peak_bytes(step, device) / MIB
        shape = "×".join(map(str, SHAPES[kind]))
        print(f"| {name} | {kind} | {shape} | {1e3 * median_seconds(step):.1f} | {peak:.1f} |", flush=True)

    share = losses.edge_band(labels).float().mean().item()
    ratio = peaks["edge_kd", FULL] / peaks["pixel_kd", FULL]
    quadratic = max(peak for (name, _), peak in peaks.items() if name.startswith(("pairwise", "sinkhorn")))
    print(
        "\nPeak memory counts the gradient, but not the inputs.\n"
        f"The edge band covers {share:.0%} of the pixels. On full logits, edge_kd takes {ratio:.0%} of "
        "pixel_kd's memory (limit 50%), by working through the band in chunks.\n"
        f"pairwise and sinkhorn_attention take at most {quadratic:.0f} MiB (limit 1024). pairwise pools 2×2 "
        "and compares C×C products in place of M×M ones, which is exact. sinkhorn_attention pools queries "
        "and keys to at most 2^20 scores an image.\n"
    )
    return ratio <= 0.5 and quadratic < 1024


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    within_limits = [report(device) for device in ["cpu", *["cuda"] * torch.cuda.is_available()]]
    sys.exit(0 if all(within_limits) else "A loss is over its memory limit.")
