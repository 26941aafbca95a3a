"""Deterministic spectral clustering of a batch of graphs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from visdistill.errors import UserError
from visdistill.losses.numerics import divisor, unit

ROUNDS = 20


def _distances(points: Tensor, centres: Tensor) -> Tensor:
    # The matrix-product shortcut rounds equal distances apart, and ties decide the result.
    return torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist")


def _k_means(points: Tensor, k: int) -> Tensor:
    """B×n×d points to B×n labels, from farthest-point seeds. A cluster that falls empty stays so."""
    centres = points[:, :1]
    for _ in range(k - 1):
        farthest = _distances(points, centres).amin(2).argmax(1)
        centres = torch.cat([centres, points.take_along_dim(farthest[:, None, None], 1)], 1)
    labels = _distances(points, centres).argmin(2)
    for _ in range(ROUNDS - 1):
        members = F.one_hot(labels, k).to(points.dtype)
        sizes = members.sum(1, keepdim=True)
        centres = (members / divisor(sizes)).mT @ points
        previous, labels = labels, _distances(points, centres).masked_fill(sizes == 0, torch.inf).argmin(2)
        if torch.equal(previous, labels):
            break
    return labels


@torch.no_grad()
def cluster(affinity: Tensor, clusters: int) -> Tensor:
    """B×n×n symmetric affinities to B×n labels below min(clusters, n)."""
    if clusters < 1:
        raise UserError(f"clusters is {clusters}. Ask for at least 1.")
    # NaN would stop the eigensolver; this way it reaches the loss, where it is reported by name.
    graph = affinity.nan_to_num(0).clamp_min(0)
    graph.diagonal(dim1=1, dim2=2).fill_(1)
    scale = graph.sum(2).rsqrt()
    _, vectors = torch.linalg.eigh(scale[:, :, None] * graph * scale[:, None])
    k = min(clusters, graph.shape[1])
    return _k_means(unit(vectors[..., -k:], 2), k)
