"""Divergences and statistics that stay finite, in value and gradient, on degenerate input."""

from math import prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from visdistill.errors import UserError
from visdistill.ranks import is_pooled, summed

Axes: TypeAlias = tuple[int, ...]

ABSENT = -1e30
"""The logit of something left out of a softmax. With -inf, its term in a KL would be 0·NaN."""


def soften(logits: Tensor, temperature: float) -> Tensor:
    if temperature <= 0:
        raise UserError(f"temperature is {temperature}, but logits are divided by it. Use a value above 0.")
    return logits if temperature == 1 else logits / temperature


def kl(teacher: Tensor, student: Tensor, dim: int = 1, temperature: float = 1.0) -> Tensor:
    """T²·KL(softmax(teacher/T) ‖ softmax(student/T)) along `dim`, which is removed."""
    target = soften(teacher, temperature).log_softmax(dim)
    log_ratio = target - soften(student, temperature).log_softmax(dim)
    return (target.exp() * log_ratio).sum(dim) * temperature**2


def divisor(total: Tensor) -> Tensor:
    """1 in place of 0, for quotients whose numerator vanishes together with `total`.

    A small ε gives the same value, but a gradient of 1/ε, which overflows fp16.
    """
    return torch.where(total > 0, total, 1)


def unit(x: Tensor, dim: int | Axes) -> Tensor:
    """x scaled to length 1 along `dim`. Zero stays zero."""
    return x / divisor(x.square().sum(dim, keepdim=True)).sqrt().clamp_min(1e-12)


def weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Σ w·v / Σ w for weights of the values' shape; 0 if they are all 0."""
    if weights is None:
        return values.mean()
    weights = weights.detach().to(values.dtype)
    total, weight = summed((values * weights).sum(), weights.sum())
    return total / divisor(weight)


def _count(x: Tensor, dims: Axes, weights: Tensor | None) -> Tensor:
    if weights is None:
        return x.new_full((), prod(x.shape[dim] for dim in dims))
    return weights.sum(dims, keepdim=True)


def _mean(x: Tensor, dims: Axes, weights: Tensor | None = None) -> Tensor:
    # Measured from the first element, the mean of a constant is exact. Otherwise its rounding error
    # would pass for a spread, and be blown up by whatever divides by it.
    origin = x.detach()[tuple(slice(1) if dim in dims else slice(None) for dim in range(x.ndim))]
    offsets = x - origin if weights is None else (x - origin).mul_(weights)
    return origin + offsets.sum(dims, keepdim=True) / divisor(_count(x, dims, weights))


def sample_sd(squares: Tensor, count: Tensor) -> Tensor:
    """The sample standard deviation from a sum of squared deviations, as a `divisor`."""
    return divisor(squares / (count - 1).clamp_min(1)).sqrt()


def standardize(x: Tensor, eps: float) -> Tensor:
    """(x − mean) / (sd + eps) along axis 1. A constant vector becomes 0."""
    centred = x - _mean(x, (1,))
    return centred / (sample_sd(centred.square().sum(1, keepdim=True), _count(x, (1,), None)) + eps)


class Moments(NamedTuple):
    """Sums of products of the deviations of a and b from their means. Reduced axes are kept."""

    aa: Tensor
    bb: Tensor
    ab: Tensor
    n: Tensor
    """How many elements each sum covers, or their total weight."""

    def correlation(self, eps: float | Tensor) -> Tensor:
        """Pearson's r; 0 where either side is constant."""
        return self.ab / (divisor(self.aa).sqrt() * divisor(self.bb).sqrt() + eps)


def moments(a: Tensor, b: Tensor, dims: Axes, weights: Tensor | None = None) -> Moments:
    """Second moments over the non-negative axes `dims`. `weights` has full size along those axes."""
    # Deviations sum to 0, so the means add nothing to the gradient and stay out of the graph.
    means, count = [_mean(x.detach(), dims, weights) for x in (a, b)], _count(a, dims, weights)
    if joint := 0 in dims and is_pooled():
        # In float64, so that the mean of a constant stays exact.
        *totals, count = summed(*(mean.double() * count for mean in means), count)
        means = [(total / divisor(count)).to(a.dtype) for total in totals]
    a, b = a - means[0], b - means[1]
    if weights is not None:
        root = weights.sqrt()
        a, b = a.mul_(root), b.mul_(root)
    sums = [(x * y).sum(dims, keepdim=True) for x, y in ((a, a), (b, b), (a, b))]
    aa, bb, ab = summed(*sums) if joint else sums
    return Moments(aa, bb, ab, count)
