"""The one training loop: teacher, baseline and student of every task."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from visdistill.console import say, track
from visdistill.data.views.batch import Batch
from visdistill.distillation.distiller import Distiller
from visdistill.errors import UserError
from visdistill.models.folder import save_model
from visdistill.models.model import Model
from visdistill.training import checkpoint
from visdistill.training.batches import Batches
from visdistill.training.log import Log
from visdistill.training.optimiser import Optimisation

_MOST_STEPS_A_LOG_LINE = 50
_LOG_LINES = 100


class Trainer:
    def __init__(self, model: Model, distiller: Distiller, optimisation: Optimisation) -> None:
        self.model, self.distiller, self.optimisation = model, distiller, optimisation
        self.device = model.mean.device
        self.optimizer = optimisation.build(distiller.parameters(), model.encoder_parameters())
        # Precision belongs to each model, and an Accelerator's is one for the whole process: we scale
        # ourselves.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=model.autocast_dtype == torch.float16)
        self.accelerator = Accelerator(device_placement=False)
        self.module = self.accelerator.prepare(distiller)

    def step(self, batch: Batch, index: int) -> Any:
        self.optimisation.set_rates(self.optimizer, index)
        self.optimizer.zero_grad()
        step = self.module(**inputs(batch.to(self.device)))
        self.accelerator.backward(self.scaler.scale(step.loss))
        self.scaler.unscale_(self.optimizer)
        # Not every parameter: a critic has its own optimiser.
        trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        torch.nn.utils.clip_grad_norm_(trained, self.optimisation.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.distiller.advance()
        return step

    def fit(
        self,
        batches: Batches,
        out: Path,
        *,
        label: str,
        workers: int,
        checkpoint_seconds: float,
        review: Callable[[int, dict[str, Any], Batch], float | None],
    ) -> float:
        """Trains to the last step, from any checkpoint in `out`, and returns the seconds it took.

        `review(the last line's step, line, batch)` follows each log line, outside the clock, and may
        return a score to log.
        """
        steps = self.optimisation.steps
        parts = {"distiller": self.distiller, "optimizer": self.optimizer, "scaler": self.scaler}
        torch.manual_seed(batches.seed)
        position = checkpoint.restore_checkpoint(out, parts, self.device) or {
            "step": 0,
            "seconds": 0,
            "log": [],
        }
        start, seconds, log = position["step"], position["seconds"], Log(out, position["log"])
        if start:
            say(f"{label}: resuming at step {start} of {steps}.")
        loader: DataLoader[Batch] = DataLoader(
            batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(start, steps),
            num_workers=workers,
            generator=torch.Generator(),  # Otherwise the loader draws from the stream that dropout uses.
        )
        interval = min(math.ceil(steps / _LOG_LINES), _MOST_STEPS_A_LOG_LINE)
        self.module.train()
        clock = saved = time.monotonic()
        for done, batch in enumerate(track(loader, label, steps, start), start + 1):
            step = self.step(batch, done - 1)
            log.add(step.loss, step.terms)
            if done % interval and done < steps:
                continue
            log.write_line(
                step=done,
                epoch=done * batches.rows / batches.labelled,
                seconds=(seconds := seconds + time.monotonic() - clock),
                lr=max(group["lr"] for group in self.optimizer.param_groups),
            )
            if (score := review((done - 1) // interval * interval, log.lines[-1], batch)) is not None:
                log.lines[-1]["score"] = score
            if done == steps or time.monotonic() - saved >= checkpoint_seconds:
                self._require_finite_weights(out)
                position = {"step": done, "seconds": seconds, "log": log.lines}
                # In this order, a checkpoint of the last step means that the model folder has it too.
                save_model(self.model, out)
                checkpoint.save_checkpoint(out, parts, position, self.device)
                saved = time.monotonic()
            clock = time.monotonic()
        log.save()
        return seconds

    def _require_finite_weights(self, out: Path) -> None:
        """A finite loss can still have an infinite gradient, and the checkpoint must stay good."""
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise UserError(
                f"The weights stopped being finite. The last good checkpoint in {out} is kept. "
                "Lower the learning rate, or use --precision fp32."
            )


def inputs(batch: Batch) -> dict[str, Any]:
    """A batch as the distiller's arguments."""
    return {
        "images": batch.images,
        "labels": batch.targets,
        "valid": batch.valid,
        "teacher_images": batch.teacher_images,
        "teacher_signals": batch.teacher_signals,
    }
