"""Batch norm over the batches of all processes.

torch's `SyncBatchNorm` runs on GPUs only, waits for the host in every layer, and replaces the modules, which
loses what a subclass adds, such as timm's activation. Here the network stays as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from visdistill.ranks import summed


@contextmanager
def joint_statistics(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Within `ranks.pooled`, and around the backward pass too, which may run a layer again."""
    with ExitStack() as undo:
        for norm in norms:
            vars(norm)["forward"] = partial(_redirected, norm)
            undo.callback(vars(norm).pop, "forward")
        yield


def _redirected(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Redirection():
        return type(norm).forward(norm, *args, **kwargs)


class _Redirection(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return _batch_norm(*args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"])
        return func(*args, **kwargs or {})


def _batch_norm(x: Tensor, *settings: Any) -> Tensor:
    running_mean, running_variance, weight, bias, momentum, eps = settings
    with torch.no_grad():
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(precise, (0, *range(2, x.ndim)), correction=0)
        dtype, mean, own = mean.dtype, mean.double(), x.numel() // x.shape[1]
        total, squares, count = summed(own * mean, own * (variance + mean.square()), mean.new_full((), own))
        mean = total / count
        mean, variance = mean.to(dtype), (squares / count - mean.square()).clamp(min=0).to(dtype)
        if running_mean is not None:
            running_mean.lerp_(mean, momentum)
            running_variance.lerp_(variance * (count / (count - 1)), momentum)
    weight = torch.ones_like(mean) if weight is None else weight
    return _Normalise.apply(x, weight, bias, mean, variance, count.to(dtype), eps)


class _Normalise(torch.autograd.Function):
    """Given the joint statistics, whose own dependence on every process's input `backward` accounts for."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, mean, variance, count, ctx.eps = inputs
        ctx.save_for_backward(x, weight, mean, (variance + ctx.eps).rsqrt(), count)
        return F.batch_norm(x, mean, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_sd, count = ctx.saved_tensors
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inverse_sd, True, ctx.eps, [False, True, True]
        )
        along, offset = (total / count for total in summed(of_weight, of_bias))
        # gain·(gradient − offset − along·normalised x), as two passes over the maps.
        gain = weight * inverse_sd
        slope = -gain * along * inverse_sd
        gain, slope, level = (
            factor.view(-1, *[1] * (x.ndim - 2)) for factor in (gain, slope, -gain * offset - slope * mean)
        )
        of_x = torch.addcmul(level, x, slope).addcmul_(gradient, gain).to(x.dtype)
        found = (of_x, of_weight, of_bias, None, None, None, None)
        return tuple(
            part if wanted else None for part, wanted in zip(found, ctx.needs_input_grad, strict=True)
        )
