"""Replaying a step's forward and backward passes as one CUDA graph.

Python takes longer to launch a small student's thousand kernels than a GPU takes to run them. A graph repeats
the kernels that it recorded and none of the Python, so it may stand in only for a step that never varies.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from visdistill.data.views.batch import Batch
from visdistill.distillation.averaged_teacher import AveragedTeacher
from visdistill.distillation.distiller import Distiller, Step
from visdistill.distillation.schedules import Schedule
from visdistill.distillation.terms.features import CWD, PKD, Hint, MultiHint
from visdistill.distillation.terms.logits import DIST, KD, PixelKD
from visdistill.models.custom import PASSED
from visdistill.models.model import Model

Passes: TypeAlias = Callable[[Sequence[Batch]], Step]
"""Runs forward and backward, and leaves new gradients on the parameters."""

_STATELESS_TERMS = (KD, PixelKD, DIST, Hint, MultiHint, CWD, PKD)
_ROOM_IN_STEPS = 2.5
"""A graph keeps a step's memory to itself, and a health check needs as much again."""


def never_varies(distiller: Distiller) -> bool:
    """Whether the same numbers give the same kernels. Others' code may branch or draw lots in Python."""
    models = [distiller.student]
    if teacher := distiller.teacher:
        models += teacher.ensemble.members if isinstance(teacher, AveragedTeacher) else [teacher.model]
    names = [model.card.architecture for model in models if isinstance(model, Model)]
    return (
        not distiller.is_loss_aware
        and all(type(term) in _STATELESS_TERMS for term in distiller.terms)
        and not any(name.startswith(("py:", PASSED)) or "hf:" in name for name in names)
    )


class Replay:
    """Records a step once the one before it had the same numbers and shapes, and did not wait for the GPU."""

    def __init__(self, distiller: Distiller) -> None:
        self._distiller = distiller
        self._steady: Any = None
        self._recording: _Recording | None = None
        self.replayed = 0

    def __call__(self, passes: Passes, parts: Sequence[Batch]) -> Step:
        distiller = self._distiller
        has_boxes = not isinstance(parts[0].targets, torch.Tensor)  # Their number differs in every batch.
        if has_boxes or (distiller.shares and distiller.shares.due(distiller.steps_done)):
            return passes(parts)
        state = _numbers(distiller), [tensor.shape for part in parts for tensor in part.tensors()]
        if state != self._steady:
            self._recording = None
            step, waited = _watched(passes, parts)
            self._steady = None if waited else state
            return step
        if self._recording is None:
            if not _has_room():
                return passes(parts)
            self._recording = _Recording(passes, parts, distiller)
        self.replayed += 1
        return self._recording(parts)


class _Recording:
    def __init__(self, passes: Passes, parts: Sequence[Batch], trained: nn.Module) -> None:
        self._parts = [part.to(torch.device("cuda")) for part in parts]
        self._graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._step = passes(self._parts)
        self._gradients = [(weight, weight.grad) for weight in trained.parameters()]

    def __call__(self, parts: Sequence[Batch]) -> Step:
        for held, part in zip(self._parts, parts, strict=True):
            for slot, tensor in zip(held.tensors(), part.tensors(), strict=True):
                slot.copy_(tensor, non_blocking=True)
        self._graph.replay()
        for weight, gradient in self._gradients:
            weight.grad = gradient
        _, loss, terms = self._step
        return Step(None, loss.clone(), {name: value.clone() for name, value in terms.items()})


def _numbers(distiller: Distiller) -> list[float]:
    """All that a graph holds as constants, and that training may change."""
    settings = (value for term in distiller.terms for value in vars(term).values())
    scheduled = [value(distiller.progress) for value in settings if isinstance(value, Schedule)]
    return [*distiller.weights.values(), *scheduled]


def _watched(passes: Passes, parts: Sequence[Batch]) -> tuple[Step, bool]:
    """The step, and whether the host waited for the GPU in it, which a recording does not allow."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            step = passes(parts)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return step, any("called a synchronizing" in str(warning.message) for warning in caught)


def _has_room() -> bool:
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return free >= _ROOM_IN_STEPS * torch.cuda.max_memory_allocated()
