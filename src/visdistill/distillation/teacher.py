"""A teacher that only ever answers."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.taps import Taps
from visdistill.fingerprints import tensor_digests
from visdistill.structures import Signals


class FrozenTeacher:
    """Not a module, so that optimisers, DDP, checkpoints and `train()` never find the model in it."""

    def __init__(self, model: nn.Module, layers: Iterable[Layer]) -> None:
        self.model = model.eval()
        self._taps = Taps(model, layers, "teacher")
        self._checksums = tensor_digests(self.model)

    @property
    def layers(self) -> list[Layer]:
        return self._taps.layers

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Signals:
        # Someone else may hold the model too, and have set it to train.
        self.model.eval()
        return self._taps.read(images)

    def convert(self, conversion: Callable[[Tensor], Tensor]) -> None:
        """Follows the distiller's `.to()`."""
        dtypes = [tensor.dtype for tensor in self.model.parameters()]
        self.model._apply(conversion)
        if dtypes != [tensor.dtype for tensor in self.model.parameters()]:
            self._checksums = tensor_digests(self.model)

    def changed(self) -> list[str]:
        """The weights and statistics that are no longer as they were."""
        now = tensor_digests(self.model)
        return [name for name, checksum in self._checksums.items() if now.get(name) != checksum]
