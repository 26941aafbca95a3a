"""Several models, or several views of one, that answer together."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor, nn

from visdistill.models.model import Model
from visdistill.models.resizing import resize
from visdistill.structures import Signals


class Ensemble(Model):
    """Its logits are the log of the mean probability. Card, grid and precision are the first member's."""

    def __init__(self, members: Sequence[Model], flip: bool = False, scales: Sequence[float] = (1,)) -> None:
        first = members[0]
        architecture = " + ".join(member.card.architecture for member in members)
        super().__init__(nn.ModuleList(members), first.card.model_copy(update={"architecture": architecture}))
        self.members, self.flip, self.scales = list(members), flip, scales
        self.trained, self.autocast_dtype = all(member.trained for member in members), first.autocast_dtype
        self.to(first.mean.device).eval().read_from(first.incoming_bands)

    def signals(self, images: Tensor) -> Signals:
        return {"logits": self.average(images, self._logits(self.members[0], images))}

    def average(self, images: Tensor, plain: Tensor) -> Tensor:
        """`plain` is the first member's B×K or B×K×h×w answer for the B×C×H×W images as they are."""
        votes = [
            (resize(logits, plain.shape[2:]) if plain.ndim == 4 else logits).log_softmax(dim=1)
            for logits in self._answers(images, plain)
        ]
        return torch.stack(votes).logsumexp(dim=0) - math.log(len(votes))

    def _answers(self, images: Tensor, plain: Tensor) -> Iterator[Tensor]:
        for member, scale, flip in product(self.members, self.scales, (False, True)[: 1 + self.flip]):
            if member is self.members[0] and scale == 1 and not flip:
                yield plain
                continue
            view = resize(images.float(), [max(1, round(side * scale)) for side in images.shape[2:]])
            logits = self._logits(member, view.flip(-1) if flip else view)
            yield logits.flip(-1) if flip and logits.ndim == 4 else logits

    def _logits(self, member: Model, images: Tensor) -> Tensor:
        member.autocast_dtype = self.autocast_dtype
        return member.signals(images)["logits"]


def members_of(model: Model) -> list[Model]:
    return model.members if isinstance(model, Ensemble) else [model]
