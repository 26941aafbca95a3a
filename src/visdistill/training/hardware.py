"""Choosing the device, each model's precision and the number of loader workers."""

import os

import torch
from torch import nn

from visdistill.errors import UserError
from visdistill.models.model import Model
from visdistill.tasks.task import Hardware

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_WORKERS = 8


def choose_device(name: str) -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return present or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"--device {name} is no device. Give auto, cpu, cuda, cuda:1 or mps.") from error
    found = present and device.type == present.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not found:
        raise UserError(f"--device {name}: PyTorch finds no such device here. Use --device cpu, or auto.")
    return device


def hardware_of(device: torch.device) -> Hardware:
    if device.type == "cuda":
        return "gpu"
    return "cpu" if device.type != "cpu" or _has_fast_bf16() else "slow_cpu"


def place(model: Model, device: torch.device, precision: str = "fp32") -> Model:
    model.to(device)
    model.autocast_dtype = _fastest(model, device) if precision == "auto" else _PRECISIONS[precision]
    return model


def loader_workers(device: torch.device) -> int:
    """On a CPU a worker would only take a core from the network."""
    return 0 if device.type == "cpu" else min(_MOST_WORKERS, (os.cpu_count() or 1) - 1)


def _fastest(model: Model, device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # A rule and not a timing, so that the same command gives the same weights.
    return torch.bfloat16 if device.type == "cpu" and _has_fast_bf16() and _is_compute_bound(model) else None


def _has_fast_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def _is_compute_bound(model: nn.Module) -> bool:
    """bf16 speeds up wide dense layers. Depthwise and narrow ones spend the gain on conversions."""
    return sum(parameter.numel() for parameter in model.parameters()) > 8_000_000
