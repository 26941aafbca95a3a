"""Timing a model on one image."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_WARM_UP_CALLS = 2
_LEAST_CALLS, _MOST_CALLS = 7, 100
_SECONDS = 1.0


@torch.inference_mode()
def latency_ms(model: Callable[[Tensor], object], image: Tensor) -> tuple[float, float]:
    """The median and the 95th percentile for a 1×C×H×W image that is already on the model's device."""

    def call() -> float:
        started = time.perf_counter()
        model(image)
        if image.device.type != "cpu":
            torch.accelerator.synchronize(image.device)
        return time.perf_counter() - started

    for _ in range(_WARM_UP_CALLS):
        call()
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        times.append(call())
    median, p95 = np.percentile(times, [50, 95]) * 1000
    return float(median), float(p95)
