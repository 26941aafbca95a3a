"""The supervised losses of the default recipes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from visdistill.ranks import summed
from visdistill.structures import Size


def soft_ce(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy of B×K logits against B×K probabilities. A row of zeros is unlabelled and left out."""
    labelled = targets.sum(dim=1)
    rows = F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)
    total, count = summed((rows * labelled).sum(), labelled.sum())
    return total / count.clamp(min=1)


def class_shares(labels: Tensor, classes: int, grid: Size) -> Tensor:
    """B×H×W labels, negative where ignored, to B×h×w×K: how many pixels of each class lie in each cell."""
    (batch, height, width), (rows, columns), device = labels.shape, grid, labels.device
    row = ((torch.arange(height, device=device) + 0.5) * rows / height).long()
    column = ((torch.arange(width, device=device) + 0.5) * columns / width).long()
    cell = (row[:, None] * columns + column) * (classes + 1) + 1
    bins = (labels.clamp(min=-1) + cell).flatten(1)
    counts = torch.zeros(batch, rows * columns * (classes + 1), device=device)
    counts.scatter_add_(1, bins, counts.new_ones(1, 1).expand_as(bins))
    return counts.view(batch, rows, columns, classes + 1)[..., 1:]


def ce_dice(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy plus Dice of B×K×h×w logits against B×H×W labels, negative where ignored.

    Each cell is scored against all the pixels that it covers, which equals scoring logits enlarged by
    repetition, at a fraction of the cost. Dice is averaged over the classes that the batch holds.
    """
    classes = logits.shape[1]
    shares = class_shares(labels, classes, (logits.shape[2], logits.shape[3])).flatten(0, 2).T.contiguous()
    # Classes first: a softmax along a short last axis does not vectorise.
    log_p = logits.float().transpose(0, 1).flatten(1).contiguous().log_softmax(dim=0)
    p = log_p.exp()
    likelihood, overlap, predicted, truth = summed(
        (shares * log_p).sum(), (p * shares).sum(dim=1), (p * shares.sum(dim=0)).sum(dim=1), shares.sum(dim=1)
    )
    cross_entropy = -likelihood / truth.sum().clamp(min=1)
    dice = 2 * overlap / (predicted + truth).clamp(min=1)
    present = truth > 0
    return cross_entropy + ((1 - dice) * present).sum() / present.sum().clamp(min=1)
