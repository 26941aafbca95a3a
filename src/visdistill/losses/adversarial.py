"""Holistic distillation (Liu et al. 2019): a critic learns to tell the student's maps from the teacher's.

The student trains on `holistic_student`; the critic trains on `holistic` or `critic_hinge`.
A critic is any callable from B×K×H×W logits to B scores, or to B maps of scores, which are averaged.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from visdistill.losses.alignment import match_size
from visdistill.losses.precision import loss

Scorer: TypeAlias = Callable[[Tensor], Tensor]


def _scores(critic: Scorer, maps: Tensor) -> Tensor:
    return critic(maps).reshape(len(maps), -1).mean(1)


@loss
def holistic_student(student: Tensor, teacher: Tensor, critic: Scorer) -> Tensor:
    """−mean D(student), on the teacher's grid. The critic's weights get no gradient from it."""
    student = match_size(student, teacher)
    if not (torch.is_grad_enabled() and student.requires_grad):
        return -_scores(critic, student).mean().detach()
    # The slope is taken here and attached by hand, which keeps any critic out of the student's graph.
    probe = student.detach().requires_grad_()
    value = -_scores(critic, probe).mean()
    (slope,) = torch.autograd.grad(value, probe)
    return value.detach() + ((student - student.detach()) * slope).sum()


@loss
def gradient_penalty(student: Tensor, teacher: Tensor, critic: Scorer, mix: Tensor | None = None) -> Tensor:
    """mean (‖∇D‖ − 1)² at mix·teacher + (1−mix)·student. `mix` has one value an image; by default random."""
    student = match_size(student.detach(), teacher)
    if mix is None:
        mix = torch.rand(len(student), device=student.device)
    share = torch.as_tensor(mix, dtype=student.dtype).to(student.device, non_blocking=True).view(-1, 1, 1, 1)
    with torch.enable_grad():
        between = (share * teacher + (1 - share) * student).requires_grad_()
        (slope,) = torch.autograd.grad(_scores(critic, between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


@loss
def holistic(
    student: Tensor, teacher: Tensor, critic: Scorer, mix: Tensor | None = None, gp_weight: float = 10.0
) -> Tensor:
    """The critic's WGAN-GP loss: mean D(student) − mean D(teacher) + gp_weight·`gradient_penalty`."""
    student = match_size(student.detach(), teacher)
    gap = _scores(critic, student).mean() - _scores(critic, teacher).mean()
    return gap + gp_weight * gradient_penalty(student, teacher, critic, mix)


@loss
def critic_hinge(student: Tensor, teacher: Tensor, critic: Scorer) -> Tensor:
    """The critic's loss with no penalty: mean ReLU(1 − D(teacher)) + mean ReLU(1 + D(student))."""
    student = match_size(student.detach(), teacher)
    return (1 - _scores(critic, teacher)).relu().mean() + (1 + _scores(critic, student)).relu().mean()
