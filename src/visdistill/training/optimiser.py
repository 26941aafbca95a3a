"""The optimiser and its learning-rate schedule."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import torch
from torch import nn, optim

_WARM_UP = 0.05


@dataclass(frozen=True)
class Optimisation:
    steps: int
    optimizer: Literal["adamw", "sgd"]
    learning_rate: float
    encoder_learning_rate: float
    weight_decay: float
    clip: float
    parts: int = 1
    """How many batches make a step, over all processes."""

    def build(self, parameters: Iterable[nn.Parameter], encoder: Iterable[nn.Parameter]) -> optim.Optimizer:
        pretrained = set(encoder)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in parameters:
            if parameter.requires_grad:
                rate = self.encoder_learning_rate if parameter in pretrained else self.learning_rate
                # Decaying a bias or a norm's gain regularises nothing.
                groups.setdefault((rate, self.weight_decay * (parameter.ndim > 1)), []).append(parameter)
        settings = [
            {"params": members, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), members in groups.items()
        ]
        if self.optimizer == "adamw":
            return optim.AdamW(settings, fused=True)
        sgd = optim.SGD(settings, momentum=0.9, fused=True)
        # Fused SGD leaves its momentum as uninitialised memory if a loss scaler skips the first step, and
        # fails on a parameter whose first gradient comes later than the others'.
        for parameter in chain.from_iterable(groups.values()):
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd

    def set_rates(self, optimizer: optim.Optimizer, step: int) -> None:
        """A linear warm-up, then polynomial decay to zero."""
        factor = min(1, (step + 1) / math.ceil(_WARM_UP * self.steps)) * (1 - step / self.steps) ** 0.9
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
