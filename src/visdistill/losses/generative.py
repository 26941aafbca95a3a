"""Masked generative distillation (Yang et al. 2022)."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visdistill.errors import UserError
from visdistill.losses.alignment import align, check_choice
from visdistill.losses.precision import full_precision, loss
from visdistill.ranks import is_pooled, own_rows


@full_precision
def _generate(masked: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.conv2d(F.conv2d(masked, w1, b1, padding=1).relu(), w2, b2, padding=1)


class MGDGenerator(nn.Module):
    """Two 3×3 convolutions of the teacher's width, with a ReLU between them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, masked: Tensor) -> Tensor:
        return _generate(masked, *self.first.parameters(), *self.second.parameters())


def _draw_keep(maps: Tensor, lam: float, mode: str, rng: torch.Generator | None) -> Tensor:
    check_choice("mode", mode, ("spatial", "channel"))
    if not 0 <= lam < 1:
        raise UserError(f"lam is {lam}, but it is the share that is masked. Use at least 0 and less than 1.")
    batch, channels, height, width = maps.shape
    shape = (1, height, width) if mode == "spatial" else (channels, 1, 1)

    def draw(rows: int) -> Tensor:
        return torch.rand(rows, *shape, generator=rng, device=maps.device if rng is None else rng.device)

    return ((own_rows(draw, batch) if is_pooled() else draw(batch)) >= lam).to(maps.device, non_blocking=True)


@loss
def mgd(
    student: Tensor,
    teacher: Tensor,
    generator: Callable[[Tensor], Tensor] | Mapping[str, Tensor],
    keep: Tensor | None = None,
    lam: float = 0.75,
    mode: str = "spatial",
    rng: torch.Generator | None = None,
    adapter_weight: Tensor | None = None,
    adapter_bias: Tensor | None = None,
    weight: float = 1.0,
) -> Tensor:
    """The squared error, summed over each image, of the teacher's map rebuilt from a masked student's.

    `generator` is an `MGDGenerator`, or its weights under the names w1, b1, w2, b2. `keep` is B×1×H×W or
    B×C×1×1; without it, each position (`mode="spatial"`) or channel is dropped with probability `lam`.
    """
    student, teacher = align(student, teacher, adapter_weight, adapter_bias)
    masked = student * (_draw_keep(student, lam, mode, rng) if keep is None else keep)
    rebuilt = _generate(masked, **generator) if isinstance(generator, Mapping) else generator(masked)
    return weight * (rebuilt - teacher).square().sum() / len(teacher)
