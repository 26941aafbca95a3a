"""The optimiser and its learning-rate schedule."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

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
        if self.optimizer == "sgd":
            return optim.SGD(settings, momentum=0.9, fused=True)
        return optim.AdamW(settings, fused=True)

    def set_rates(self, optimizer: optim.Optimizer, step: int) -> None:
        """A linear warm-up, then polynomial decay to zero."""
        factor = min(1, (step + 1) / math.ceil(_WARM_UP * self.steps)) * (1 - step / self.steps) ** 0.9
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
