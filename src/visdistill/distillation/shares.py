"""Each term's share of the student's gradient: measured now and then, and turned into weights on request."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from visdistill.errors import UserError
from visdistill.ranks import mean_over_ranks

_MEASUREMENTS = 10
_STEPS_APART = (20, 500)
_MEMORY = 0.5
"""How much of the former estimate is kept, since one batch is a noisy witness."""
_MAGNIFICATIONS = (2.0**10, 1.0, 2.0**-10)
"""As in a loss scaler, the first keeps fp16 gradients from vanishing, and the others from overflowing."""


class Shares:
    """A share is the norm of a term's weighted gradient, over the sum of these norms, the task's included."""

    def __init__(self, wanted: Mapping[str, float], total_steps: int | None) -> None:
        if sum(wanted.values()) >= 1:
            raise UserError(
                f"The terms' shares add up to {sum(wanted.values()):g}. Keep them below 1: the rest is the "
                "share of the labels and of the terms that have a `weight` alone."
            )
        self.wanted = dict(wanted)
        fewest, most = _STEPS_APART
        self.every = min(max(total_steps // _MEASUREMENTS, fewest), most) if total_steps else most
        self.norms: dict[str, float] = {}
        """Of the unweighted gradients."""
        self.cosines: dict[str, float] = {}
        """Between each term's gradient and the task's."""
        self.measured_at = -1

    def due(self, step: int) -> bool:
        """Gradients change fastest at the start, so steps 0, 2, 8, 32... are measured too."""
        early = step < self.every and step.bit_count() == 1 and step.bit_length() % 2 == 0
        return step != self.measured_at and (early or step % self.every == 0)

    def measure(self, step: int, values: Mapping[str, Tensor], parameters: Iterable[Tensor]) -> None:
        """One backward pass for each value, which leaves the graph and `.grad` as they are."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.measured_at, task = step, None
        for name, value in values.items():
            gradient = flat_gradient(value, trained)
            if not 0 < (norm := float(gradient.norm())) < math.inf:
                continue
            self.norms[name] = self.norms.get(name, norm) ** _MEMORY * norm ** (1 - _MEMORY)
            if name == "task":
                task = gradient / norm
            elif task is not None:
                cosine = float(task @ gradient) / norm
                self.cosines[name] = _MEMORY * self.cosines.get(name, cosine) + (1 - _MEMORY) * cosine

    def balanced(self, weights: Mapping[str, float], peaks: Mapping[str, float]) -> dict[str, float]:
        """`weights`, with each term that wants a share scaled to have it where its weight is at its peak."""
        wanted = {name: share for name, share in self.wanted.items() if name in self.norms}
        fixed = sum(weights[name] * norm for name, norm in self.norms.items() if name not in wanted)
        total = fixed / (1 - sum(wanted.values())) or 1.0
        return dict(weights) | {
            name: weights[name] / peaks[name] * share * total / self.norms[name]
            for name, share in wanted.items()
        }

    def under(self, weights: Mapping[str, float]) -> dict[str, float]:
        """The shares that these weights give; empty before the first measurement."""
        parts = {name: weight * self.norms.get(name, 0.0) for name, weight in weights.items()}
        total = sum(parts.values())
        return {name: part / total for name, part in parts.items()} if total else {}

    def state_dict(self) -> dict[str, Any]:
        return {"norms": dict(self.norms), "cosines": dict(self.cosines)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.norms, self.cosines, self.measured_at = dict(state["norms"]), dict(state["cosines"]), -1


def flat_gradient(value: Tensor, parameters: Sequence[Tensor], joint: bool = True) -> Tensor:
    """As one vector, averaged over the processes if `joint`."""
    for factor in _MAGNIFICATIONS:
        if value.requires_grad and parameters:
            parts = torch.autograd.grad(value * factor, parameters, retain_graph=True, materialize_grads=True)
            gradient = torch.cat([part.flatten() for part in parts]).float() / factor
        else:
            gradient = value.new_zeros(max(1, sum(map(torch.numel, parameters))), dtype=torch.float32)
        if (mean_over_ranks(gradient) if joint else gradient).isfinite().all():
            break
    return gradient
