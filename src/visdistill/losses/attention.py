"""Matching attention after Sinkhorn balancing."""

from collections.abc import Sequence
from math import prod

import torch.nn.functional as F
from torch import Tensor

from visdistill.errors import UserError
from visdistill.losses.alignment import check_axes, check_choice
from visdistill.losses.numerics import unit
from visdistill.losses.precision import full_precision, loss
from visdistill.structures import Size


@full_precision
def sinkhorn(scores: Tensor, iterations: int = 5) -> Tensor:
    """B×Nq×Nk scores to attention whose rows sum to 1 and whose columns approach equal sums."""
    # In the log domain, since a column that no query attends to underflows to 0.
    plan = scores.log_softmax(-1)
    for _ in range(iterations):
        plan = plan.log_softmax(-2).log_softmax(-1)
    return plan.exp()


def _check_grid(key_grid: Sequence[int] | None, keys: int) -> Size:
    if key_grid is None or len(key_grid) != 2 or prod(key_grid) != keys:
        raise UserError(f"key_grid is {key_grid}. Give the height and width on which the {keys} keys lie.")
    return int(key_grid[0]), int(key_grid[1])


@loss
def sinkhorn_scores(
    student: Tensor,
    teacher: Tensor,
    iterations: int = 5,
    distance: str = "squared",
    key_grid: Sequence[int] | None = None,
) -> Tensor:
    """`sinkhorn_attention` on ready B×Nq×Nk scores."""
    check_choice("distance", distance, ("squared", "wasserstein"))
    check_axes(student, teacher)
    difference = sinkhorn(student, iterations) - sinkhorn(teacher, iterations)
    if distance == "squared":
        return difference.square().sum(-1).mean()
    on_grid = difference.unflatten(-1, _check_grid(key_grid, difference.shape[-1]))
    vertical, horizontal = (on_grid.sum(dim).cumsum(-1).abs().mean() for dim in (-1, -2))
    return vertical + horizontal


def _on_grids(student: Tensor, teacher: Tensor, grid: Sequence[int] | None) -> tuple[Tensor, Tensor, Size]:
    """Both as B×d×h×w, and the smaller of their grids. Tokens with no grid form one row."""
    check_axes(student, teacher, 1)
    if student.ndim == 3:
        if student.shape[1] != teacher.shape[1]:
            raise UserError(
                f"The student's tokens {tuple(student.shape)} and the teacher's {tuple(teacher.shape)} "
                "differ in number. Pass them as B×d×h×w maps, so that they can be pooled to one grid."
            )
        size = (1, student.shape[1]) if grid is None else _check_grid(grid, student.shape[1])
        student, teacher = student.mT.unflatten(2, size), teacher.mT.unflatten(2, size)
    return (
        student,
        teacher,
        (min(student.shape[2], teacher.shape[2]), min(student.shape[3], teacher.shape[3])),
    )


def _halve(grid: Size) -> Size:
    height, width = grid
    return ((height + 1) // 2, width) if height > width else (height, (width + 1) // 2)


@loss
def sinkhorn_attention(
    student_q: Tensor,
    student_k: Tensor,
    teacher_q: Tensor,
    teacher_k: Tensor,
    iterations: int = 5,
    distance: str = "squared",
    key_grid: Sequence[int] | None = None,
    cosine: bool = False,
    max_scores: int = 2**20,
) -> Tensor:
    """The distance between two networks' Sinkhorn-balanced attention, averaged over queries.

    Queries and keys are B×N×d tokens or B×d×h×w maps, with heads concatenated; d may differ between the
    networks. Maps are average-pooled to the smaller grid. The more numerous of queries and keys are then
    pooled by halves until an image has at most `max_scores` scores.
    `distance="wasserstein"` needs the keys as maps, or their `key_grid`.
    """
    if distance == "wasserstein" and student_k.ndim == 3:
        _check_grid(key_grid, student_k.shape[1])
    student_q, teacher_q, queries = _on_grids(student_q, teacher_q, None)
    student_k, teacher_k, keys = _on_grids(student_k, teacher_k, key_grid)
    while prod(queries) * prod(keys) > max(1, max_scores):
        queries, keys = (_halve(queries), keys) if prod(queries) >= prod(keys) else (queries, _halve(keys))

    def scores(q: Tensor, k: Tensor) -> Tensor:
        q, k = F.adaptive_avg_pool2d(q, queries).flatten(2), F.adaptive_avg_pool2d(k, keys).flatten(2)
        return unit(q, 1).mT @ unit(k, 1) if cosine else (q * q.shape[1] ** -0.5).mT @ k

    return sinkhorn_scores(
        scores(student_q, student_k), scores(teacher_q, teacher_k), iterations, distance, keys
    )
