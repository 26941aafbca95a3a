"""The student's gain over the baseline, as records."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from visdistill.metrics.intervals import over_images, over_seeds, whole_score
from visdistill.reporting.records import GainRecord, PartRecord, SeedRecord
from visdistill.structures import Scores, Tally

_RARE = 0.25
"""A class is rare below this share of the mean class's training labels."""


def gain_between(baseline: Scores, student: Scores) -> GainRecord:
    """Both were scored on the same images, in the same order."""
    ours, theirs = student.tallies["all"], baseline.tallies["all"]
    return _gain(student.score - baseline.score, over_images(theirs, ours), len(ours))


def gain_over_seeds(seeds: Sequence[SeedRecord]) -> GainRecord | None:
    gains = [seed.student - seed.baseline for seed in seeds]
    return _gain(fmean(gains), over_seeds(gains), len(gains)) if len(gains) > 1 else None


def gains_by_part(baseline: Scores, student: Scores, trained_on: Mapping[str, int]) -> dict[str, PartRecord]:
    """The parts that the task and the split have. `trained_on` counts each class's training labels."""
    parts = {
        name: _part(baseline.tallies[name], tally)
        for name, tally in student.tallies.items()
        if name != "all" and name in baseline.tallies
    }
    limit = _RARE * fmean(trained_on.values())
    rare = {
        index: name
        for index, name in enumerate(student.labels)
        if student.labels[name] and trained_on[name] < limit
    }
    if rare:
        parts["rare_classes"] = _part(baseline.tallies["all"], student.tallies["all"], rare)
    return {name: part for name, part in parts.items() if part}


def _part(baseline: Tally, student: Tally, classes: dict[int, str] | None = None) -> PartRecord | None:
    indices = list(classes) if classes else None
    before, after = whole_score(baseline, indices), whole_score(student, indices)
    if math.isnan(after - before):
        return None
    gain = _gain(after - before, over_images(baseline, student, indices), len(student))
    return PartRecord(baseline=before, student=after, gain=gain, classes=list((classes or {}).values()))


def _gain(points: float, interval: tuple[float, float] | None, samples: int) -> GainRecord:
    # A split without a single object has no mAP in any resample.
    low, high = interval if interval and not math.isnan(interval[0]) else (None, None)
    return GainRecord(points=points, low=low, high=high, samples=samples)
