"""What every loss does before its arithmetic: leave half precision and cut the teacher off."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def _promote(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Promote fp16 and bf16 arguments to fp32 and switch autocast off. Float64 stays as it is."""

    @wraps(function)
    def promoted(*args: Any, **kwargs: Any) -> R:
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        device = next((tensor.device.type for tensor in tensors), "cpu")
        has_autocast = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if has_autocast else nullcontext():
            return function(*map(_promote, args), **{name: _promote(v) for name, v in kwargs.items()})

    return promoted


def loss(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """The conventions that all losses share.

    The function runs in `full_precision`, and arguments whose names start with `teacher` are detached.
    An empty batch gives 0, attached to the graph of the first argument.
    """
    parameters = signature(function)
    first = next(iter(parameters.parameters))
    teacher_names = [name for name in parameters.parameters if name.startswith("teacher")]

    @wraps(function)
    def conventional(*args: Any, **kwargs: Any) -> Tensor:
        given = parameters.bind(*args, **kwargs).arguments
        teachers = {name: given[name].detach() for name in teacher_names if isinstance(given[name], Tensor)}
        if all(tensor.numel() == 0 for tensor in (given[first], *teachers.values())):
            return given[first].sum()
        return function(**given | teachers)  # type: ignore[call-arg]

    return full_precision(conventional)
