"""Finding the layers that must stay in float."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import onnx

from visdistill.console import track
from visdistill.deploy.int8.calibration import View, calibrate
from visdistill.deploy.int8.layout import Layout
from visdistill.deploy.int8.scheme import Scheme
from visdistill.deploy.int8.writing import write
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.tasks import TASKS

_MOST_GROUPS = 24
_RANKING_SHARE = 1 / 3
"""Of the search images: enough to tell a sensitive group from a hardy one."""
_WORK_A_VALUE = 200
"""A network with fewer multiply-adds for each value that it writes, such as a MobileNet, spends its time on
memory and conversions. It gains little speed from int8, which is then worth only half the drift."""


class Candidate(NamedTuple):
    scheme: Scheme
    content: bytes
    drop: float
    """Points of score lost on the search images."""


class Search:
    """Neighbouring layers are tried in groups, as each border between float and int8 costs a conversion.

    `score(model)` scores a model on the labelled images that `views` show.
    """

    def __init__(
        self,
        fp32: OnnxModel,
        calibration_views: Sequence[View],
        views: Sequence[View],
        score: Callable[[OnnxModel], float],
    ) -> None:
        self.fp32, self.views, self.score, self.gauge = fp32, views, score, TASKS[fp32.card.task].gauge
        self.layout = Layout(onnx.load(fp32.path))
        self.calibration = calibrate(self.layout, calibration_views)
        self.bands = fp32.incoming_bands
        self.expected, self.fp32_score = self._answers(fp32.path.read_bytes(), views), score(fp32)
        # Layers on pooled vectors have no time to save, and the last layers' outputs are the answer itself.
        last = self.layout.last_layers()
        worthwhile = [
            weight for weight, uses in self.calibration.uses.items() if uses > 1 and weight not in last
        ]
        self.layers = worthwhile or list(self.layout.layers)
        written = sum(self.calibration.uses[w] * len(self.layout.weight(w)) for w in self.layers)
        gains_speed = self._work(self.layers) > _WORK_A_VALUE * written
        self.drift_a_point = self.gauge.drift_a_point / (1 if gains_speed else 2)
        self._drifts: dict[frozenset[str], float] = {}
        self._candidates: dict[frozenset[str], Candidate] = {}

    def within(self, budget: float) -> Candidate:
        """The most int8 that loses no more than `budget` points or, if there is none, the least."""

        def holds(layers: list[str]) -> bool:
            return self.is_steady(layers, budget) and self._candidate(layers).drop <= budget

        return self._candidate(self._most(holds))

    def steady(self, budget: float) -> Scheme:
        """The most int8 whose drift suits `budget`, whatever it scores."""
        return self._scheme(self._most(lambda layers: self.is_steady(layers, budget)))

    def is_steady(self, layers: list[str], budget: float) -> bool:
        """Whether the answers stay close enough to fp32's for `budget` to hold on other images too."""
        return self.drift(layers) <= budget * self.drift_a_point

    def drift(self, layers: list[str]) -> float:
        scheme = self._scheme(layers)
        if (key := frozenset(scheme.int8)) not in self._drifts:
            self._drifts[key] = self.gauge.drift(self.expected, self._answers(write(scheme), self.views))
        return self._drifts[key]

    def judged(self, scheme: Scheme) -> Candidate:
        content = write(scheme)
        return Candidate(scheme, content, self.fp32_score - self.score(self.opened(content)))

    def opened(self, content: bytes) -> OnnxModel:
        return OnnxModel(self.fp32.path, self.bands, content)

    def _most(self, holds: Callable[[list[str]], bool]) -> list[str]:
        if holds(self.layers):
            return self.layers
        ranked = self._ranked

        def first(count: int) -> list[str]:
            return [weight for group in ranked[:count] for weight in group]

        return first(1 + bisect_left(range(2, len(ranked)), True, key=lambda count: not holds(first(count))))

    @cached_property
    def _ranked(self) -> list[list[str]]:
        """The hardiest group, which is always int8, and then the others by the work they save for their harm.

        Groups disturb the answer independently, so it is the squares of their drifts that add up.
        """
        size = math.ceil(len(self.layers) / _MOST_GROUPS)
        groups = [self.layers[start : start + size] for start in range(0, len(self.layers), size)]
        count = math.ceil(_RANKING_SHARE * len(self.views))
        trials = []
        for group in track(groups, "Finding sensitive layers", len(groups)):
            scheme = self._scheme(group)
            answers = self._answers(write(scheme, scheme.int8), self.views[:count])
            harm = self.gauge.drift(self.expected[:count], answers) ** 2
            trials.append((harm / self._work(group), harm, group))
        hardiest = min(trials, key=lambda trial: trial[1])[2]
        return [hardiest, *(group for _, _, group in sorted(trials) if group is not hardiest)]

    def _work(self, layers: list[str]) -> int:
        """Multiply-adds for one image."""
        return sum(self.calibration.uses[weight] * self.layout.weight(weight).numel() for weight in layers)

    def _scheme(self, layers: list[str]) -> Scheme:
        return Scheme(self.layout, self.calibration, layers)

    def _candidate(self, layers: list[str]) -> Candidate:
        if (key := frozenset(layers)) not in self._candidates:
            self._candidates[key] = self.judged(self._scheme(layers))
        return self._candidates[key]

    def _answers(self, content: bytes, views: Sequence[View]) -> list[Any]:
        model = OnnxModel(self.fp32.path, draft=content)
        return [self.gauge.keep(model(view.pixels), view.real) for view in views]
