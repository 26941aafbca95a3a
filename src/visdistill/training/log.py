"""The JSONL log of a training run."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from visdistill.errors import UserError
from visdistill.files import write_text

FILE_NAME = "log.jsonl"


class Log:
    """Sums the losses on their device, so that a step never waits for it."""

    def __init__(self, folder: Path, lines: list[dict[str, Any]]) -> None:
        self.lines = lines
        self._path = folder / FILE_NAME
        self._names: list[str] = []
        self._steps: list[Tensor] = []

    def add(self, loss: Tensor, terms: dict[str, Tensor]) -> None:
        self._names = list(terms)
        self._steps.append(torch.stack([value.detach().float() for value in (loss, *terms.values())]))

    def write_line(self, **position: float) -> None:
        """Logs the means since the last line, and stops the run if one is not finite."""
        steps, self._steps = torch.stack(self._steps).cpu(), []
        loss, *means = steps.mean(dim=0).tolist()
        if not math.isfinite(loss):
            # The first bad step names the cause; once the weights are spoilt, every term is.
            _, *first = steps[~steps.isfinite().all(dim=1)][0].tolist()
            names = [name for name, value in zip(self._names, first, strict=True) if not math.isfinite(value)]
            raise UserError(
                f"The loss `{', '.join(names) or 'total'}` stopped being finite by step {position['step']}. "
                f"The last good checkpoint in {self._path.parent} is kept. Lower that term's weight or the "
                "learning rate, or use --precision fp32."
            )
        self.lines.append({**position, "loss": loss, "terms": dict(zip(self._names, means, strict=True))})
        self.save()

    def save(self) -> None:
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in self.lines))
