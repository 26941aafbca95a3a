"""The one training loop: teacher, baseline and student of every task."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from visdistill import ranks
from visdistill.console import say, track
from visdistill.data.views.batch import Batch
from visdistill.distillation.distiller import Distiller, Step
from visdistill.errors import UserError
from visdistill.models.convolutions import quick_gradients
from visdistill.models.folder import save_model
from visdistill.models.model import Model
from visdistill.stopping import STOP_SIGNALS, deferred_stop, stop
from visdistill.training.batches import Batches
from visdistill.training.checkpoint import own_random_numbers, restore_checkpoint, save_checkpoint
from visdistill.training.feed import feeding
from visdistill.training.joint_norm import joint_statistics
from visdistill.training.log import Log
from visdistill.training.optimiser import Optimisation

_MOST_STEPS_A_LOG_LINE = 50
_LOG_LINES = 100

Reviewer: TypeAlias = Callable[[int, dict[str, Any], Batch], float | None]
"""Gets the last line's step, the new line and a batch, outside the clock, and may return a score to log."""


class Trainer:
    """With several processes, every one builds it and calls each of its methods."""

    def __init__(self, model: Model, distiller: Distiller, optimisation: Optimisation) -> None:
        self.model, self.distiller, self.optimisation = model, distiller, optimisation
        self.device = model.mean.device
        self.optimizer = optimisation.build(distiller.parameters(), model.encoder_parameters())
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=model.autocast_dtype == torch.float16)
        self.module: Any = _Losses(distiller)
        self._shared = ranks.world_size() > 1
        self._norms = [m for m in distiller.modules() if self._shared and isinstance(m, _BatchNorm)]
        if self._shared:
            # Many networks hold layers that no loss reaches: a spare stage, or an auxiliary head.
            self.module = nn.parallel.DistributedDataParallel(self.module, find_unused_parameters=True)
            self.module.broadcast_buffers = False  # They start equal, and joint statistics keep them so.

    def step(self, parts: Batch | Sequence[Batch], index: int) -> Step:
        """One update from the mean gradient of some batches. Returns their mean loss and terms."""
        parts = [parts] if isinstance(parts, Batch) else parts
        self.optimisation.set_rates(self.optimizer, index)
        self.optimizer.zero_grad()
        steps, net = [], self.model.net
        # A simulated int8 network stays in eval mode, and must see its convolutions as they are.
        quicker = quick_gradients(net) if self.device.type == "cpu" and net.training else nullcontext()
        with ranks.pooled(self._shared), joint_statistics(self._norms), quicker:
            for left, batch in zip(reversed(range(len(parts))), parts, strict=True):
                with self.module.no_sync() if self._shared and left else nullcontext():
                    steps.append(self.module(**inputs(batch.to(self.device))))
                    self.scaler.scale(steps[-1].loss / len(parts)).backward()
        self.scaler.unscale_(self.optimizer)
        trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        nn.utils.clip_grad_norm_(trained, self.optimisation.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.distiller.advance()
        table = torch.stack([torch.stack([step.loss.detach(), *step.terms.values()]) for step in steps])
        loss, *terms = table.mean(dim=0)
        return Step(None, loss, dict(zip(steps[0].terms, terms, strict=True)))

    def fit(
        self,
        batches: Batches,
        out: Path,
        *,
        label: str,
        workers: int,
        checkpoint_seconds: float,
        review: Reviewer,
    ) -> Log:
        """Trains to the last step, from any checkpoint in `out`, and saves the model there."""
        steps, parts, log = self.optimisation.steps, self.optimisation.parts, Log(out)
        state = {"distiller": self.distiller, "optimizer": self.optimizer, "scaler": self.scaler, "log": log}
        interval = min(math.ceil(steps / _LOG_LINES), _MOST_STEPS_A_LOG_LINE)
        with own_random_numbers(batches.seed, self.device):
            ranks.on_each(lambda: restore_checkpoint(out, state, self.device))
            if log.step:
                say(f"{label}: resuming at step {log.step} of {steps}.")
            log.rewrite()
            self.module.train()
            with (
                feeding(batches, range(log.step, steps), parts, workers, self.device) as feed,
                deferred_stop() as request,
            ):
                clock = saved = time.monotonic()
                for own_parts in track(feed, label, steps, log.step):
                    _, loss, terms = self.step(own_parts, log.step)
                    log.add(loss, terms)
                    log.waited += feed.waited
                    # Clocks and signals differ between the processes, which must save and stop as one.
                    cause = ranks.highest(request.signal or time.monotonic() - saved >= checkpoint_seconds)
                    has_line = log.step % interval == 0 or log.step == steps
                    if not (has_line or cause):
                        continue
                    log.collect()
                    log.seconds += time.monotonic() - clock
                    if has_line:
                        line = log.means() | {
                            "epoch": log.step * parts * batches.rows / batches.labelled,
                            "lr": max(group["lr"] for group in self.optimizer.param_groups),
                            "shares": self.distiller.gradient_shares,
                        }
                        score = review((log.step - 1) // interval * interval, line, own_parts[0])
                        log.append(line if score is None else line | {"score": score})
                    if cause or log.step == steps:
                        self._save(out, state)
                        saved = time.monotonic()
                    if cause in STOP_SIGNALS:
                        say(f"{label}: saved at step {log.step} of {steps}. Repeat the command to continue.")
                        stop(cause)
                    clock = time.monotonic()
        self.optimizer.zero_grad()
        return log

    def _save(self, out: Path, state: dict[str, Any]) -> None:
        # A finite loss can still have an infinite gradient, and the checkpoint must stay good.
        if not torch.stack([weight.isfinite().all() for weight in self.distiller.parameters()]).all():
            raise UserError(
                f"The weights stopped being finite. The last good checkpoint in {out} is kept. "
                "Lower the learning rate, or use --precision fp32."
            )
        # In this order, a checkpoint of the last step means that the model folder has it too.
        ranks.on_main(lambda: save_model(self.model, out))
        save_checkpoint(out, state, self.device)


class _Losses(nn.Module):
    """Drops the student's output, as DDP would run backward through all of it, in the loss or not."""

    def __init__(self, distiller: Distiller) -> None:
        super().__init__()
        self.distiller = distiller

    def forward(self, **inputs: Any) -> Step:
        return self.distiller(**inputs)._replace(output=None)


def inputs(batch: Batch) -> dict[str, Any]:
    """A batch as the distiller's arguments."""
    return {
        "images": batch.images,
        "labels": batch.targets,
        "valid": batch.valid,
        "teacher_images": batch.teacher_images,
        "teacher_signals": batch.teacher_signals,
    }
