"""Losses on what is alike within one network: pairs of channels, pairs of places, clusters of places."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from visdistill.errors import UserError
from visdistill.losses.alignment import check_axes, match_size
from visdistill.losses.clustering import cluster
from visdistill.losses.numerics import ABSENT, kl, soften, unit
from visdistill.losses.precision import full_precision, loss


def _channel_cosines(features: Tensor) -> Tensor:
    channels = unit(features.flatten(2), 2)
    return channels @ channels.mT


def _nodes(features: Tensor) -> Tensor:
    """B×C×H×W to B×N×C vectors of length 1."""
    return unit(features, 1).flatten(2).mT


@loss
def gram(student: Tensor, teacher: Tensor) -> Tensor:
    """The MSE of the C×C cosines between the channels of B×C×H×W maps. Their sizes may differ."""
    check_axes(student, teacher, 2)
    return (_channel_cosines(student) - _channel_cosines(teacher)).square().mean()


def _redundancy(features: Tensor) -> Tensor:
    channels = features.shape[1]
    return _channel_cosines(features).triu(1).square().sum((1, 2)) / max(1, channels * (channels - 1) // 2)


@loss
def orthogonality(student: Tensor, teacher: Tensor) -> Tensor:
    """The gap in mean squared cosine between different channels. Channels and sizes may differ."""
    check_axes(student, teacher, 1)
    return (_redundancy(student) - _redundancy(teacher)).abs().mean()


@loss
def pairwise(
    student: Tensor, teacher: Tensor, window: int | Sequence[int] = (2, 2), scale: float | None = None
) -> Tensor:
    """Liu et al. 2019: the MSE of the cosines between all pairs of max-pooled places. Channels may differ.

    `scale` gives the pooling window as a share of the map's sides, in place of `window`.
    """
    student = match_size(student, teacher, same_channels=False)
    if scale is not None:
        window = [max(1, int(scale * side)) for side in teacher.shape[2:]]
    height, width = (window, window) if isinstance(window, int) else map(int, window)
    s, t = (_nodes(F.max_pool2d(x, (height, width), ceil_mode=True)) for x in (student, teacher))
    batch, nodes = s.shape[:2]
    if nodes <= s.shape[2] + t.shape[2]:
        return (s @ s.mT - t @ t.mT).square().mean()
    # ‖SSᵀ − TTᵀ‖² = ‖SᵀS‖² + ‖TᵀT‖² − 2‖SᵀT‖², which needs C×C matrices in place of the M×M ones.
    ss, tt, st = ((a.mT @ b.to(a.dtype) / nodes).square().sum() for a, b in ((s, s), (t, t), (s, t)))
    return (ss + tt - 2 * st) / batch


def _pooled_nodes(features: Tensor, teacher: Tensor, max_grid: int) -> Tensor:
    if max_grid < 1:
        raise UserError(f"max_grid is {max_grid}. Use at least 1.")
    grid = (min(teacher.shape[2], max_grid), min(teacher.shape[3], max_grid))
    return _nodes(F.adaptive_avg_pool2d(features, grid))


def _cluster_nodes(nodes: Tensor, clusters: int) -> Tensor:
    # On a constant map all eigenvectors but one are arbitrary, and would split it at random.
    varies = (nodes - nodes[:, :1]).abs().amax((1, 2)) > 1e-6
    return cluster(nodes @ nodes.mT, clusters) * varies[:, None]


@full_precision
def spectral_clusters(teacher: Tensor, clusters: int = 8, max_grid: int = 16) -> Tensor:
    """B×N: the cluster that `spectral` gives each cell of the pooled teacher map, row by row."""
    return _cluster_nodes(_pooled_nodes(teacher.detach(), teacher, max_grid), clusters)


@loss
def spectral(
    student: Tensor, teacher: Tensor, clusters: int = 8, tau: float = 0.1, max_grid: int = 16
) -> Tensor:
    """Cluster the teacher's places, then match how near each place is to each cluster. Widths may differ."""
    check_axes(student, teacher, 1)
    student, teacher = (_pooled_nodes(x, teacher, max_grid) for x in (student, teacher))
    members = F.one_hot(_cluster_nodes(teacher, clusters), clusters)
    empty = members.sum(1, keepdim=True) == 0

    def logits(nodes: Tensor) -> Tensor:
        prototypes = unit(members.mT.to(nodes.dtype) @ nodes, 2)
        return soften(nodes @ prototypes.mT, tau).masked_fill(empty, ABSENT)

    return kl(logits(teacher), logits(student), 2).mean()
