"""Losses on Pearson correlations, which ignore scale and offset."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from visdistill.errors import UserError
from visdistill.losses.alignment import align, check_levels, match_size
from visdistill.losses.masks import grid_weights
from visdistill.losses.numerics import divisor, moments, sample_sd, soften, weighted_mean
from visdistill.losses.precision import loss
from visdistill.ranks import summed

ALL_PIXELS = (0, 2, 3)


@loss
def dist(
    student: Tensor,
    teacher: Tensor,
    temperature: float = 1.0,
    inter: float = 1.0,
    intra: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """Huang et al. 2022: 1 − r between probabilities, along the classes (inter) and the rows (intra).

    Logits are n×K, or B×K×H×W with every pixel a row and an optional B×H×W `mask`.
    """
    student, teacher = (soften(z, temperature).softmax(1) for z in (match_size(student, teacher), teacher))
    if teacher.ndim != 4:
        student, teacher = (p.reshape(*p.shape[:2], -1, 1) for p in (student, teacher))
    weights = grid_weights(mask, teacher)
    across_classes = weighted_mean(1 - moments(student, teacher, (1,)).correlation(1e-8), weights)
    across_rows = (1 - moments(student, teacher, ALL_PIXELS, weights).correlation(1e-8)).mean()
    (rows,) = summed(teacher.new_full((), teacher[:, 0].numel()) if weights is None else (weights > 0).sum())
    return temperature**2 * (inter * across_classes + intra * across_rows * (rows > 1))


@loss
def _pkd_level(student: Tensor, teacher: Tensor, mask: Tensor | None) -> Tensor:
    student, teacher = align(student, teacher)
    ss, tt, st, count = moments(student, teacher, ALL_PIXELS, grid_weights(mask, teacher))
    s, t = (sample_sd(squares, count) + 1e-6 for squares in (ss, tt))
    # The squared difference of the standardised maps, expanded so that they need not be built.
    return 0.5 * ((ss / (s * s) + tt / (t * t) - 2 * st / (s * t)) / divisor(count)).mean()


def pkd(
    student: Tensor | Sequence[Tensor], teacher: Tensor | Sequence[Tensor], mask: Tensor | None = None
) -> Tensor:
    """Cao et al. 2022: half the MSE after standardising each channel over batch and positions.

    Takes B×C×H×W maps, or lists of pyramid levels, which are summed. `mask` is B×H×W.
    """
    students, teachers = ([x] if isinstance(x, Tensor) else x for x in (student, teacher))
    check_levels(students, teachers)
    return torch.stack([_pkd_level(s, t, mask) for s, t in zip(students, teachers, strict=True)]).sum()


@loss
def nir(student: Tensor, band: Tensor, k: int = 3) -> Tensor:
    """1 − the mean |r| of the k channels of B×C×h×w features that best follow a B×1×H×W image band."""
    if band.ndim != 4 or band.shape[:2] != (len(student), 1):
        raise UserError(
            f"The band's shape {tuple(band.shape)} does not fit the features' {tuple(student.shape)}. "
            "Give one band of each image, as B×1×H×W."
        )
    if k < 1:
        raise UserError(f"k is {k}. Ask for at least 1 channel to follow the band.")
    band = band.detach().to(student.dtype)
    # Without its offset, a constant band is still exactly constant after the pooling.
    band = F.adaptive_avg_pool2d(band - band[..., :1, :1], (student.shape[2], student.shape[3]))
    sums = moments(student, band, (2, 3))
    strength = sums.correlation(1e-8 * sums.n).flatten(1).abs()
    return 1 - strength.topk(min(k, student.shape[1])).values.mean()
