"""What one image costs a PyTorch model or an ONNX file. Figures carry the names of the results' fields."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.backends import mha
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from visdistill.deploy import stopwatch
from visdistill.errors import UserError
from visdistill.models.model import Model

_MODEL_SECONDS, _MODEL_ROUNDS = 0.7, 8
_FILE_SECONDS, _FILE_ROUNDS = 1.5, 40
_FLOPS = flop_registry | {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        torch.ops.aten._scaled_dot_product_flash_attention
    ]
}


def model_costs(models: Sequence[Model], image: Tensor) -> list[dict[str, Any]]:
    """For raw 1×C×H×W pixels, in full precision, each on its own device."""
    timings = time_models(models, image)
    return [
        {"runtime": f"PyTorch, {model.mean.device}", "params": model.parameter_count}
        | _work(model, image)
        | _picked(timing)
        for model, timing in zip(models, timings, strict=True)
    ]


@torch.inference_mode()
def time_models(models: Sequence[Model], image: Tensor) -> list[dict[str, Any]]:
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(full_precision(model))
        calls = [partial(_call, model, image.to(model.mean.device)) for model in models]
        return stopwatch.time_in_turns(calls, _MODEL_SECONDS, _MODEL_ROUNDS)


def file_costs(files: Sequence[Path], image: Tensor) -> list[dict[str, Any]]:
    """On the CPU. `image` is real, as a detector's time depends on what it finds, and in the files' bands."""
    threads, pixels = torch.get_num_threads(), image.float().cpu().numpy()
    try:
        rows = stopwatch.measure(
            files, "cpu", threads, pixels.shape[2:], None, _FILE_SECONDS, _FILE_ROUNDS, pixels
        )
    except stopwatch.BenchError as error:
        raise UserError(str(error)) from error
    return [{"runtime": "onnxruntime, cpu"} | _picked(row) for row in rows]


@contextmanager
def full_precision(model: object) -> Iterator[None]:
    if not isinstance(model, Model):
        yield
        return
    trained_in, model.autocast_dtype = model.autocast_dtype, None
    try:
        yield
    finally:
        model.autocast_dtype = trained_in


def _picked(row: dict[str, Any]) -> dict[str, Any]:
    return {key: row[key] for key in ("latency_ms", "latency_p95_ms", "memory_bytes") if key in row}


def _call(model: Model, image: Tensor) -> None:
    model(image)
    if image.device.type != "cpu":
        torch.accelerator.synchronize(image.device)


@torch.no_grad()
def _work(model: Model, image: Tensor) -> dict[str, int]:
    image, fused = image.to(model.mean.device), mha.get_fastpath_enabled()
    mha.set_fastpath_enabled(False)  # It would hide a whole layer in one operator that has no formula.
    try:
        with full_precision(model), _Meter([image, *model.parameters(), *model.buffers()]) as meter:
            model(image)
    finally:
        mha.set_fastpath_enabled(fused)
    return {"macs": meter.flops // 2, "memory_bytes": meter.peak}


class _Meter(TorchDispatchMode):
    """Adds up arithmetic, and finds the most bytes that tensors hold at once, alike on any device."""

    def __init__(self, held: list[Tensor]) -> None:
        super().__init__()
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._bytes = self.peak = self.flops = 0
        self._note(held)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := _FLOPS.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        self._note(tree_leaves(result))
        return result

    def _note(self, values: list[Any]) -> None:
        for storage in (value.untyped_storage() for value in values if isinstance(value, Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak = max(self.peak, self._bytes)
