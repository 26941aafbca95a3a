"""COCO's mAP for many resamples of the images at once.

Which detection finds which object is settled within an image, so it is worked out once. A resample only
changes how many times each detection counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROW: Any = np.dtype([("xywh", float, 4), ("label", int), ("area", float), ("score", float), ("crowd", bool)])
"""A detection or an object."""
MOST_DETECTIONS = 100
"""Of one class in one image."""

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_EVERY_THRESHOLD = 2 ** len(_THRESHOLDS) - 1
"""A set of thresholds is an integer with a bit for each."""
_RECALL_STEPS = 100


@dataclass(frozen=True)
class _Ranking:
    """One class's D detections over the split, surest first."""

    objects: Tensor
    """The image of each object to find."""
    images: Tensor
    """D."""
    right: Tensor
    """D: the thresholds at which it finds an object."""
    wrong: Tensor
    """D: those at which it is a false alarm. At the rest it is ignored."""


@dataclass
class Matches:
    """A `Tally` that does no work until it is asked."""

    images: list[tuple[np.ndarray, np.ndarray]]
    """The detections and the objects of each."""
    largest_area: float = 1e10

    def __len__(self) -> int:
        return len(self.images)

    def scores(self, counts: Tensor, classes: Sequence[int] | None = None) -> Tensor:
        averages = [
            _average_precision(ranking, counts)
            for label, ranking in self._rankings.items()
            if classes is None or label in classes
        ]
        return 100 * torch.stack(averages).nanmean(0) if averages else counts[0].double() * torch.nan

    @cached_property
    def _rankings(self) -> dict[int, _Ranking]:
        detections, objects = [], []
        for image, (found, truth) in enumerate(self.images):
            found = _surest(found)
            counted = self._in_range(truth) & ~truth["crowd"]
            right, unmatched = _match(found, truth, counted)
            where = np.full(len(found), image)
            detections.append(
                [found["score"], found["label"], where, right, unmatched * self._in_range(found)]
            )
            objects.append([truth["label"][counted], np.full(counted.sum(), image)])
        scores, labels, *columns = np.concatenate(detections, axis=1)
        object_labels, object_images = np.concatenate(objects, axis=1)
        order = np.argsort(-scores, kind="stable")
        labels, ranked = labels[order], np.array(columns, np.int64)[:, order]
        return {
            label: _Ranking(
                torch.from_numpy(object_images[object_labels == label]),
                *torch.from_numpy(ranked[:, labels == label]),
            )
            for label in np.unique(object_labels).tolist()
        }

    def _in_range(self, rows: np.ndarray) -> np.ndarray:
        return (rows["area"] >= 0) & (rows["area"] <= self.largest_area)


def _surest(found: np.ndarray) -> np.ndarray:
    """By class, and then surest first."""
    found = found[np.lexsort((-found["score"], found["label"]))]
    rank = np.arange(len(found)) - np.searchsorted(found["label"], found["label"])
    return found[rank < MOST_DETECTIONS]


def _match(found: np.ndarray, truth: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, the thresholds at which it takes a counted object, and those where it takes none.

    Surer detections choose first, and take the free object that they overlap most, a counted one if they can.
    """
    detections, objects = np.nonzero(found["label"][:, None] == truth["label"])
    overlaps = _overlaps(found["xywh"][detections], truth["xywh"][objects], truth["crowd"][objects])
    reached = 2 ** np.searchsorted(_THRESHOLDS, overlaps, side="right") - 1
    pairs = np.stack([detections, objects, reached, counted[objects], truth["crowd"][objects]], axis=1)
    pairs = pairs[np.lexsort((-objects, -overlaps, ~counted[objects], detections))]
    right, unmatched, free = (
        [0] * len(found),
        [_EVERY_THRESHOLD] * len(found),
        [_EVERY_THRESHOLD] * len(truth),
    )
    for detection, target, thresholds, counts, crowd in pairs[pairs[:, 2] > 0].tolist():
        taken = thresholds & unmatched[detection] & free[target]
        unmatched[detection] -= taken
        right[detection] += taken if counts else 0
        free[target] -= 0 if crowd else taken
    return np.array(right), np.array(unmatched)


def _overlaps(found: np.ndarray, truth: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """The IoU of P pairs of xywh boxes. With a crowd, the share of the detection that lies within it."""
    ends = np.minimum(found[:, :2] + found[:, 2:], truth[:, :2] + truth[:, 2:])
    shared = (ends - np.maximum(found[:, :2], truth[:, :2])).clip(min=0).prod(1)
    own = found[:, 2:].prod(1)
    return shared / np.where(crowd, own, own + truth[:, 2:].prod(1) - shared).clip(min=1e-12)


def _average_precision(ranking: _Ranking, counts: Tensor) -> Tensor:
    """R values, each the mean over thresholds and recalls. NaN for a resample without the class."""
    objects = counts[ranking.objects].sum(0).double()
    best = counts.new_zeros(len(_THRESHOLDS), _RECALL_STEPS + 1, counts.shape[1])
    for threshold, curve in enumerate(best):
        right, wrong = ((each >> threshold & 1).bool() for each in (ranking.right, ranking.wrong))
        if not right.any():
            continue
        # Precision peaks only where an object is found, so false alarms are summed between those places.
        hits = counts[ranking.images[right]].cumsum_(0)
        bounds = F.pad(wrong.cumsum(0)[right], (1, 0))
        alarms = ranking.images[wrong][: int(bounds[-1])]
        misses = F.embedding_bag(alarms, counts, bounds[:-1], mode="sum").cumsum_(0)
        recall = hits / objects.clamp(min=1)
        # The highest step reached, by the very floating-point comparison that COCO makes.
        nearest = (recall * _RECALL_STEPS).round_()
        reached = nearest.long() - (recall < nearest * (1 / _RECALL_STEPS)).long()
        curve.scatter_reduce_(0, reached, hits / (hits + misses).clamp_(min=1), "amax")
    for step in reversed(range(_RECALL_STEPS)):
        torch.maximum(best[:, step], best[:, step + 1], out=best[:, step])
    return best.mean((0, 1)).double().where(objects > 0, torch.nan)
