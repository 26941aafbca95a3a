"""Weights that respond to the losses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from visdistill.distillation.settings import Count, NonNegative, Positive, check_fields, from_keys
from visdistill.errors import UserError, suggest
from visdistill.ranks import mean_over_ranks


@dataclass(kw_only=True)
class LossAware:
    """Every so many steps, leans on a feature term that is still high, and eases a task loss that is.

    A factor multiplies the weight each time the mean unweighted value is above its threshold, until the
    product of those factors reaches its limit.
    """

    every: Count = 100
    feature: str = "l2_ssim"
    """The name of the term to watch."""
    feature_above: NonNegative = 0.015
    feature_factor: Positive = 1.05
    feature_limit: Positive = 1.5
    task_above: NonNegative = 1.2
    task_factor: Positive = 0.95
    task_limit: Positive = 0.7

    def __post_init__(self) -> None:
        check_fields(self, "loss_aware")


def loss_aware_settings(
    given: LossAware | Mapping[str, Any] | bool | None, names: list[str]
) -> LossAware | None:
    """`True` stands for the defaults. `names` are those of the terms."""
    if given is None or given is False or not names:
        return None
    settings = (
        given
        if isinstance(given, LossAware)
        else from_keys(LossAware, {} if given is True else given, "loss_aware")
    )
    if settings.feature not in names:
        raise UserError(
            f"loss_aware watches the term {settings.feature!r}, which is not among the terms. "
            f"Set its `feature`. {suggest(settings.feature, names)}"
        )
    return settings


class Balancer:
    """Applies `LossAware`. Its sums are no buffers, since DDP would overwrite those with rank 0's."""

    def __init__(self, settings: LossAware, names: list[str]) -> None:
        self.every = settings.every
        rules = {
            settings.feature: (settings.feature_above, settings.feature_factor, settings.feature_limit),
            "task": (settings.task_above, settings.task_factor, settings.task_limit),
        }
        self.rules = {name: rule for name, rule in rules.items() if name in (*names, "task")}
        self.multipliers = dict.fromkeys(self.rules, 1.0)
        self._totals = torch.zeros(2, len(self.rules))
        """Sums and counts since the last check, the same on every rank."""
        self._pending: list[Tensor] = []

    def record(self, values: Mapping[str, Tensor], like: Tensor) -> None:
        seen = torch.stack([values.get(name, like.new_full((), torch.nan)).float() for name in self.rules])
        self._pending.append(torch.stack([seen.nan_to_num(0, 0, 0), seen.isfinite().float()]))

    def advance(self, steps_done: int) -> None:
        if self._pending:
            latest = mean_over_ranks(torch.stack(self._pending).sum(dim=0))
            self._totals, self._pending = self._totals.to(latest.device) + latest, []
        if steps_done % self.every:
            return
        for (name, (above, factor, limit)), (total, count) in zip(
            self.rules.items(), self._totals.T.tolist(), strict=True
        ):
            if count and total / count > above:
                self.multipliers[name] = (min if factor > 1 else max)(limit, factor * self.multipliers[name])
        self._totals = torch.zeros_like(self._totals)

    def state_dict(self) -> dict[str, Any]:
        return {"multipliers": dict(self.multipliers), "totals": self._totals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.multipliers, self._totals, self._pending = dict(state["multipliers"]), state["totals"], []
