"""One class for each pixel."""

import math
from collections import Counter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from visdistill.data.catalog import Catalog, Sample
from visdistill.data.views.geometry import Placement
from visdistill.data.views.mixing import Mix
from visdistill.losses.supervised import ce_dice
from visdistill.metrics.segmentation import SegmentationScorer
from visdistill.models.model import Model
from visdistill.models.resizing import resize
from visdistill.structures import IGNORE, Signals, Size
from visdistill.tasks.drift import Gauge, logit_rows, margin_drift
from visdistill.tasks.logits import regroup_logits
from visdistill.tasks.per_pixel import PerPixelTask
from visdistill.tasks.sizes import scaled, typical_size, with_area, within
from visdistill.tasks.task import ENCODERS_BEST_FIRST, Hardware

_AUXILIARY_WEIGHT = 0.4
_LOSS_STRIDE = 4
"""Coarser logits are enlarged to this stride for the loss, to learn where in a cell an edge lies."""


class Segmentation(PerPixelTask):
    name = "segmentation"
    scorer = SegmentationScorer
    ready_score = 65
    ready_size = (512, 512)
    gauge = Gauge(logit_rows, margin_drift, budget=0.5, drift_a_point=10)
    output_term = MappingProxyType({"loss": "pixel_kd", "temperature": 2})
    dense = True
    averages = ("flip", "scales", "window")

    def defaults(self, data: Catalog, hardware: Hardware) -> dict[str, Any]:
        gpu = hardware == "gpu"
        # A scene's pixels have a ground size that must stay. A photo's don't, and a crop should show
        # much of it.
        max_side = None if data.scenes else 2048 if gpu else 640
        size = within(typical_size(data), max_side)
        return {
            "teacher": "guided/resnet50" if gpu else "guided/mobilenetv3_large_100",
            "student": "mobile/mobilenetv3_large_100",
            "students": [f"mobile/{name}" for name in ENCODERS_BEST_FIRST],
            "size": with_area(size, min(math.prod(size), 512 * 1024 if gpu else 256**2)),
            "max_side": max_side,
            "batch_size": 8,
            "steps": {"gpu": 40_000, "cpu": 1400, "slow_cpu": 1000}[hardware],
            "teacher_steps": {"gpu": 30_000, "cpu": 700, "slow_cpu": 300}[hardware],
            "learning_rate": 5e-3,
            "encoder_learning_rate": 1.5e-3,
            "augmentation": {"zoom": (0.7, 1.5), "colour": 0.8, "overhead": data.scenes},
        }

    def default_recipe(self, guided: bool, hardware: Hardware, needs_answers: bool) -> str:
        if not guided:
            return self.name
        # A teacher that a CPU tuned for some minutes says nothing on labelled images that the labels do not.
        return "guide-logits" if needs_answers or hardware == "gpu" else "guide"

    def working_size(self, size: Size, view: Size, max_side: int | None) -> Size:
        return within(size, max_side)

    def place(
        self, samples: list[Sample], placements: list[Placement], valid: Tensor, classes: int
    ) -> Tensor:
        masks = torch.full(valid.shape, IGNORE)
        for row, (sample, placement) in enumerate(zip(samples, placements, strict=True)):
            if isinstance(sample.target, Tensor):
                masks[row] = placement.resample(
                    sample.target[None], (valid.shape[1], valid.shape[2]), "nearest"
                )
        return masks.masked_fill_(~valid, IGNORE)

    def mix(self, targets: Tensor, mix: Mix) -> Tensor:
        return mix.apply(targets)

    def loss(self, model: Model, signals: Signals, targets: Tensor) -> Tensor:
        grid = scaled((targets.shape[1], targets.shape[2]), 1 / _LOSS_STRIDE)

        def score(logits: Tensor) -> Tensor:
            return ce_dice(resize(logits, grid) if logits.shape[3] < grid[1] else logits, targets)

        loss = score(signals["logits"])
        return loss + _AUXILIARY_WEIGHT * score(signals["aux"]) if "aux" in signals else loss

    def regroup(self, output: Tensor, sets: list[list[int]]) -> Tensor:
        return regroup_logits(output, sets)

    def chance(self, data: Catalog) -> float:
        """The mIoU of always naming the commonest class."""
        pixels = Counter(data.class_counts)
        return 100 * max(pixels.values()) / pixels.total() / len(pixels)
