"""A training command with everything about it decided."""

import math
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from visdistill import ranks
from visdistill.commands.steps.frozen_plan import write_plan
from visdistill.config.settings import MACHINE_SETTINGS, Training
from visdistill.data.catalog import Catalog, Item
from visdistill.errors import UserError
from visdistill.files import write_text
from visdistill.tasks.task import Task
from visdistill.training.hardware import loader_workers

S = TypeVar("S", bound=Training, covariant=True)

_SECONDS_TO_APPEAR = 65
"""An NFS client may trust what it knows of a folder for a minute."""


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
        _require_shared(self.out, "--out")
        if (cache := getattr(self.settings, "cache_dir", None)) and decided.get("cache") != "off":
            _require_shared(Path(cache), "--cache-dir")
        _require_agreement(self.settings.model_dump(mode="json", exclude=MACHINE_SETTINGS) | self.inputs)
        ranks.on_main(lambda: write_plan(self.out, self.settings, self.inputs))


def _require_agreement(plan: dict[str, Any]) -> None:
    main, *others = ranks.on_each(lambda: plan)
    for number, other in enumerate(others, 1):
        if keys := [key for key in main if other.get(key) != main[key]]:
            raise UserError(
                f"Process {number} and the main one differ in: {', '.join(keys)}. Give every machine the "
                "same command, data and weights."
            )


def _require_shared(folder: Path, option: str) -> None:
    """Every process must see a file that the main one has just written there."""
    if ranks.world_size() == 1:
        return
    probe = folder / ranks.on_main(lambda: f".probe-{uuid.uuid4().hex}")

    def appears() -> bool:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        return probe.exists()

    ranks.on_main(lambda: write_text(probe, "", durable=False))
    seen = ranks.on_each(appears)
    ranks.on_main(probe.unlink)
    if not all(seen):
        raise UserError(
            f"{option} {folder} is not the same folder for process {seen.index(False)} as for the main one. "
            "Choose a folder on a disk that all the machines share."
        )
