"""Losses on class logits, one row a sample or a proposal."""

import torch
import torch.nn.functional as F
from torch import Tensor

from visdistill.losses.alignment import match_size
from visdistill.losses.masks import check_rows, ignored_label, is_labelled
from visdistill.losses.numerics import ABSENT, kl, soften, standardize, weighted_mean
from visdistill.losses.precision import full_precision, loss
from visdistill.ranks import summed


def _mean_of_rows(values: Tensor, weights: Tensor | None, logits: Tensor) -> Tensor:
    if weights is not None:
        check_rows("weights", weights, logits)
    return weighted_mean(values, weights)


@loss
def kd(student: Tensor, teacher: Tensor, temperature: float = 4.0, weights: Tensor | None = None) -> Tensor:
    """Hinton et al. 2015: T²·KL over classes, for n×K or B×K×H×W logits. `weights` is n or B×H×W."""
    return _mean_of_rows(kl(teacher, match_size(student, teacher), 1, temperature), weights, teacher)


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    """The mean over labelled rows or pixels, and 0 where PyTorch's gives NaN because there are none."""
    check_rows("labels", labels, logits)
    valid = is_labelled(labels, ignored_label(ignore_index, logits.shape[1]))
    total = F.cross_entropy(logits, labels.long().where(valid, -1), ignore_index=-1, reduction="sum")
    total, count = summed(total, valid.sum())
    return total / count.clamp_min(1)


@loss
def kd_total(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    temperature: float = 4.0,
    alpha: float = 0.9,
    ignore_index: int | None = None,
) -> Tensor:
    """(1−α)·cross-entropy + α·`kd`. Rows with an ignored label learn from the teacher alone."""
    supervised = cross_entropy(student, labels, ignore_index)
    return (1 - alpha) * supervised + alpha * kd(student, teacher, temperature)


@loss
def mixup_kd(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    labels_partner: Tensor,
    lam: float,
    temperature: float = 4.0,
    alpha: float = 0.9,
    ignore_index: int | None = None,
) -> Tensor:
    """`kd_total` for images mixed as λ·x + (1−λ)·partner. The teacher must have scored the mixed image."""
    own, partner = (cross_entropy(student, y, ignore_index) for y in (labels, labels_partner))
    return (1 - alpha) * (lam * own + (1 - lam) * partner) + alpha * kd(student, teacher, temperature)


@full_precision
def standardize_logits(logits: Tensor) -> Tensor:
    """Each row as (z − mean) / sd. Pass the result to `dkd` for its scale-free form."""
    return standardize(logits, 1e-7)


@loss
def logit_std(student: Tensor, teacher: Tensor, temperature: float = 2.0) -> Tensor:
    """Sun et al. 2024: `kd` on standardised logits, so that their scale need not match."""
    return kd(standardize_logits(match_size(student, teacher)), standardize_logits(teacher), temperature)


@loss
def dkd(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    temperature: float = 4.0,
    alpha: float = 1.0,
    beta: float = 8.0,
    ignore_index: int | None = None,
) -> Tensor:
    """Zhao et al. 2022: α·KL of the true class against the rest + β·KL among the rest. Logits n×K."""
    student = match_size(student, teacher)
    check_rows("labels", labels, student)
    valid = is_labelled(labels, ignored_label(ignore_index, student.shape[1]))
    target = labels.long().where(valid, 0).unsqueeze(1)

    def split(logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = soften(logits, temperature)
        rest = logits.scatter(1, target, ABSENT)
        return torch.cat([logits.gather(1, target), rest.logsumexp(1, keepdim=True)], 1), rest

    (student_pair, student_rest), (teacher_pair, teacher_rest) = split(student), split(teacher)
    rows = alpha * kl(teacher_pair, student_pair) + beta * kl(teacher_rest, student_rest)
    return temperature**2 * weighted_mean(rows, valid)


@loss
def roi_kd(
    student: Tensor, teacher: Tensor, iou: Tensor, temperature: float = 2.0, floor: float = 0.1
) -> Tensor:
    """`kd` on R×K logits of the same proposals, each weighted by max(its best IoU with a true box, floor)."""
    return kd(student, teacher, temperature, iou.clamp_min(floor))


@loss
def binary_kd(
    student: Tensor, teacher: Tensor, temperature: float = 1.0, weights: Tensor | None = None
) -> Tensor:
    """For sigmoid heads: T²·Σ over classes of the two-way KL, averaged over rows.

    Logits are n×K or B×K×H×W, and `weights` is n or B×H×W.
    """
    student, teacher = soften(match_size(student, teacher), temperature), soften(teacher, temperature)
    target = teacher.sigmoid().to(student.dtype)
    cross, own = (F.binary_cross_entropy_with_logits(z, target, reduction="none") for z in (student, teacher))
    return temperature**2 * _mean_of_rows((cross - own).sum(1), weights, teacher)
