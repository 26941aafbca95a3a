"""Keeps padding and missing data out of a term."""

from torch import Tensor

from visdistill.distillation.terms.base import Context
from visdistill.losses.masks import grid_weights


def mask_for(tensor: Tensor, context: Context) -> Tensor | None:
    """The step's pixel mask, if the tensor is a map."""
    return context.mask if tensor.ndim == 4 else None


def blanked(tensor: Tensor, context: Context) -> Tensor:
    """Zero on the cells that hold no valid pixel. For losses with no mask: there, both sides then agree."""
    weights = grid_weights(mask_for(tensor, context), tensor)
    return tensor if weights is None else tensor.where(weights > 0, 0)
