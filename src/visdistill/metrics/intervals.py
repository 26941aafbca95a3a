"""95% intervals of a paired gain: over the images of a split, and over seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from scipy.special import stdtrit

from visdistill.structures import Tally

RESAMPLES = 1000
_AT_ONCE = 250
_TAIL = 0.025


def whole_score(tally: Tally, classes: Sequence[int] | None = None) -> float:
    """Of the split as it is. NaN if it holds nothing to score."""
    return float(tally.scores(torch.ones(len(tally), 1), classes))


def over_images(
    baseline: Tally, student: Tally, classes: Sequence[int] | None = None
) -> tuple[float, float] | None:
    """The percentile bootstrap. Both are scored on the same resamples, so a hard image's luck cancels."""
    images = len(baseline)
    if images != len(student):
        raise ValueError(f"One model was scored on {images} images, the other on {len(student)}.")
    if images < 2:
        return None
    generator, gains = torch.Generator().manual_seed(0), []
    for _ in range(RESAMPLES // _AT_ONCE):
        drawn = torch.randint(images, (images, _AT_ONCE), generator=generator)
        counts = torch.zeros(drawn.shape).scatter_add_(0, drawn, torch.ones(drawn.shape))
        gains.append(student.scores(counts, classes) - baseline.scores(counts, classes))
    low, high = torch.cat(gains).nanquantile(torch.tensor([_TAIL, 1 - _TAIL]).double()).tolist()
    return low, high


def over_seeds(gains: Sequence[float]) -> tuple[float, float] | None:
    """Student's t interval of the mean."""
    if len(gains) < 2:
        return None
    margin = float(stdtrit(len(gains) - 1, 1 - _TAIL)) * stdev(gains) / len(gains) ** 0.5
    return fmean(gains) - margin, fmean(gains) + margin
