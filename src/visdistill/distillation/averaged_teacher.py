"""A teacher whose logits are averaged over views and models."""

from collections.abc import Iterable

import torch
from torch import Tensor

from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.teacher import FrozenTeacher
from visdistill.models.ensemble import Ensemble
from visdistill.structures import Signals


class AveragedTeacher(FrozenTeacher):
    """Features cannot be averaged across models, so they are the first member's, on the plain view."""

    def __init__(self, ensemble: Ensemble, layers: Iterable[Layer]) -> None:
        super().__init__(ensemble.members[0], layers)
        self.ensemble = ensemble

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Signals:
        signals = super().__call__(images)
        if "logits" in signals:
            signals["logits"] = self.ensemble.average(images, signals["logits"])
        return signals
