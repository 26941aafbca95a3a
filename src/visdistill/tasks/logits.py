"""What classification and segmentation share: an output with one logit a class."""

import torch
from torch import Tensor

from visdistill.models.resizing import resize
from visdistill.tasks.sizes import scaled
from visdistill.tasks.task import Predictor


def regroup_logits(logits: Tensor, sets: list[list[int]]) -> Tensor:
    """B×K×... to B×len(sets)×...; the logit of an empty set is minus infinity."""
    return torch.stack([logits[:, members].logsumexp(dim=1) for members in sets], dim=1)


def probabilities(predictor: Predictor, images: Tensor) -> Tensor:
    """B×K or B×K×H×W, averaged over the predictor's flips and scales."""
    size = images.shape[2], images.shape[3]
    total, flips = torch.zeros(()), (False, True)[: 1 + predictor.flip]
    for scale in predictor.scales:
        view = images if scale == 1 else resize(images.float(), scaled(size, scale))
        for flipped in flips:
            logits = predictor.run(view.flip(-1) if flipped else view)
            if logits.ndim == 4:
                logits = resize(logits.flip(-1) if flipped else logits, size)
            total = total + logits.softmax(dim=1)
    return total / (len(predictor.scales) * len(flips))
