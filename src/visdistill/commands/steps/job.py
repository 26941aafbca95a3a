"""A training command with everything about it decided."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from visdistill import ranks
from visdistill.commands.steps.frozen_plan import write_plan
from visdistill.config.settings import Training
from visdistill.data.catalog import Catalog, Item
from visdistill.errors import UserError
from visdistill.tasks.task import Task
from visdistill.training.hardware import loader_workers

S = TypeVar("S", bound=Training, covariant=True)


@dataclass
class Job(Generic[S]):
    settings: S
    data: Catalog
    name: str
    task: Task
    device: torch.device
    out: Path
    labelled: list[Item]
    unlabelled: list[Item]
    trust: list[str]
    modules: dict[str, nn.Module]
    """Models that were passed as objects, by setting."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the data and the starting weights."""
    synthetic: bool = False

    def __post_init__(self) -> None:
        size, parts = self.settings.batch_size, self.parts
        if size % parts:
            raise UserError(
                f"--batch-size {size} does not divide into {parts} equal parts ({ranks.launched()} processes "
                f"times --accumulate {self.settings.accumulate}). Use --batch-size {size + -size % parts}."
            )

    @property
    def parts(self) -> int:
        """How many batches make a step."""
        return ranks.launched() * self.settings.accumulate

    @property
    def workers(self) -> int:
        return loader_workers(self.device) if self.settings.workers is None else self.settings.workers

    def steps(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * len(self.labelled) / self.settings.batch_size, 2)))

    def spec(self, key: str) -> str | nn.Module:
        return self.modules.get(key, getattr(self.settings, key))

    def freeze(self, **decided: Any) -> None:
        self.settings = self.settings.model_copy(update=decided)
        ranks.on_main(lambda: write_plan(self.out, self.settings, self.inputs))
