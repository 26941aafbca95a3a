"""What the processes of a distributed run share."""

from typing import Any

import torch
from torch import Tensor, distributed


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def mean_over_ranks(value: Tensor) -> Tensor:
    """In place, and without gradient."""
    if _is_distributed():
        distributed.all_reduce(value)
        value /= distributed.get_world_size()
    return value


def gather(value: Tensor) -> Tensor:
    """Every rank's batch, of one shape, joined along the first axis. Gradients flow back to each."""
    return _Gather.apply(value) if _is_distributed() else value


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        value = value.contiguous()
        parts = [torch.empty_like(value) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, value)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Summed, since DDP goes on to divide by the number of ranks.
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total.chunk(distributed.get_world_size())[distributed.get_rank()]
