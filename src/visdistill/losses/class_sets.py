"""Losses on sets of classes: heads whose classes differ, and coarse groups of many classes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

from visdistill.errors import UserError
from visdistill.losses.alignment import match_size
from visdistill.losses.clustering import cluster
from visdistill.losses.logits import kd
from visdistill.losses.masks import check_rows
from visdistill.losses.numerics import ABSENT, divisor, soften
from visdistill.losses.precision import full_precision, loss

ClassSets: TypeAlias = Sequence[Sequence[int]]


@lru_cache(maxsize=32)
def _index(sets: tuple[tuple[int, ...], ...], classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The listed classes and the set of each. Cached, so that a step copies nothing to the device."""
    members = [index for indices in sets for index in indices]
    if not all(sets):
        raise UserError(f"Class set {sets.index(())} is empty. Give it a class, or remove it on both sides.")
    if outside := [index for index in members if not 0 <= index < classes]:
        raise UserError(f"The class sets name {outside}, but this head has the classes 0 to {classes - 1}.")
    if repeated := sorted({index for index in members if members.count(index) > 1}):
        raise UserError(f"The class sets list {repeated} more than once. Put each class in one set.")
    owners = [number for number, indices in enumerate(sets) for _ in indices]
    # An index made during a validation pass must also serve the training steps after it.
    with torch.inference_mode(False):
        return torch.tensor(members, device=device), torch.tensor(owners, device=device)


def _merge(logits: Tensor, sets: ClassSets, temperature: float) -> Tensor:
    members, owners = _index(tuple(tuple(map(int, s)) for s in sets), logits.shape[1], logits.device)
    chosen = logits.index_select(1, members)
    if len(members) == len(sets):
        return chosen
    chosen = soften(chosen, temperature)
    shape = (len(logits), len(sets), *logits.shape[2:])
    owner_of_each = owners.view(-1, *[1] * (logits.ndim - 2)).expand_as(chosen)
    peaks = chosen.new_full(shape, ABSENT).scatter_reduce_(1, owner_of_each, chosen.detach(), "amax")
    sums = chosen.new_zeros(shape).index_add(1, owners, (chosen - peaks.index_select(1, owners)).exp())
    return temperature * (sums.log() + peaks)


@full_precision
def map_classes(logits: Tensor, sets: ClassSets, temperature: float = 1.0) -> Tensor:
    """T·logsumexp(z/T) over each set of classes: n×K to n×J, or B×K×H×W to B×J×H×W.

    Unlisted classes drop out. The result suits any logit loss at the same temperature.
    """
    if len(sets) < 2:
        raise UserError(
            f"The heads share {len(sets)} of their classes, and a softmax needs at least 2. "
            "Fine-tune the teacher on this data, or use feature losses."
        )
    return _merge(logits, sets, temperature)


@loss
def mapped_kd(
    student: Tensor,
    teacher: Tensor,
    student_sets: ClassSets,
    teacher_sets: ClassSets,
    temperature: float = 2.0,
) -> Tensor:
    """`kd` over shared classes: the j-th is `student_sets[j]` in one head, `teacher_sets[j]` in the other."""
    if len(student_sets) != len(teacher_sets):
        raise UserError(
            f"Got {len(student_sets)} student_sets and {len(teacher_sets)} teacher_sets. "
            "Give one of each for every shared class."
        )
    student = map_classes(match_size(student, teacher, same_channels=False), student_sets, temperature)
    return kd(student, map_classes(teacher, teacher_sets, temperature), temperature)


@loss
def grouped_kd(
    student: Tensor,
    teacher: Tensor,
    groups: Sequence[int] | Tensor,
    temperature: float = 4.0,
    beta: float = 2.0,
) -> Tensor:
    """KL between groups of classes + β·KL within them. `groups` gives the group of each of the K classes."""
    student = match_size(student, teacher)
    if len(groups) != student.shape[1]:
        raise UserError(f"groups has {len(groups)} entries for {student.shape[1]} classes. Give one a class.")
    members: dict[int, list[int]] = {}
    for index, group in enumerate(groups.tolist() if isinstance(groups, Tensor) else groups):
        members.setdefault(group, []).append(index)
    sets = list(members.values())
    between = kd(_merge(student, sets, temperature), _merge(teacher, sets, temperature), temperature)
    # By the chain rule of KL, the part within groups is the whole less the part between them.
    return between + beta * (kd(student, teacher, temperature) - between)


def find_groups(probabilities: Tensor, labels: Tensor | None = None, clusters: int = 8) -> list[int]:
    """`groups` for `grouped_kd`: at most `clusters` groups of classes that the teacher confuses.

    Takes the teacher's n×K probabilities with their n labels, or its K×K class means alone.
    """
    # A confident teacher's confusions are too small for fp32 beside the diagonal.
    probabilities = probabilities.detach().cpu().double()
    classes = probabilities.shape[1]
    labels = torch.arange(classes) if labels is None else labels.cpu().long()
    check_rows("labels", labels, probabilities)
    known = (labels >= 0) & (labels < classes)
    sums = probabilities.new_zeros(classes, classes).index_add_(0, labels[known], probabilities[known])
    means = sums / divisor(labels[known].bincount(minlength=classes))[:, None]
    return cluster((means + means.T)[None] / 2, clusters)[0].unique(return_inverse=True)[1].tolist()
