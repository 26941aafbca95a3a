"""What torchvision's detectors share: a backbone with a feature pyramid, and anchors on it."""

from abc import abstractmethod
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from visdistill.models.batch_norm import tolerating_single_values
from visdistill.models.card import ModelCard
from visdistill.models.detection.aligned_loss import aligned_loss
from visdistill.models.detection.detector import Detector
from visdistill.models.detection.truth import Truth
from visdistill.models.resizing import nearest_multiple
from visdistill.structures import Signals, Size


class AnchoredDetector(Detector):
    """Calls the network's parts directly: its own forward pass gives either losses or boxes, never logits."""

    net: Any
    cell_anchors: Tensor

    def __init__(self, net: nn.Module, card: ModelCard, generator: AnchorGenerator) -> None:
        super().__init__(net, card)
        self.register_buffer("cell_anchors", torch.stack(generator.cell_anchors).float(), persistent=False)
        self.level_names: list[str] = []
        """What the backbone calls its maps, known once it has run."""

    @abstractmethod
    def _dense_head(self, levels: list[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 B×A×K sigmoid logits and B×A×4 boxes."""

    def _working_size(self, height: int, width: int) -> Size:
        # At other sizes a map's cells are no whole number of pixels, and anchors drift off them.
        return nearest_multiple(self.card.input_size, 32)

    def _run(self, prepared: Tensor) -> Signals:
        alone = self.net.training and len(prepared) == 1
        with self.autocast(), tolerating_single_values(self.net) if alone else nullcontext():
            named = self.net.backbone(prepared)
        named = {"0": named} if isinstance(named, Tensor) else named
        self.level_names, levels = list(named), list(named.values())
        logits, boxes = self._dense_head(levels, self._anchors(levels))
        pyramid = {f"pyramid.{index}": level.float() for index, level in enumerate(levels)}
        return pyramid | {"dense.logits": logits, "dense.boxes": boxes}

    def _anchors(self, levels: list[Tensor]) -> Tensor:
        """A×4, where `AnchorGenerator` puts them. Its list of images would fix an export's batch."""
        height, width = self._working_size(*self.card.input_size)
        anchors = []
        for level, shapes in zip(levels, self.cell_anchors, strict=True):
            rows, columns = (int(side) for side in level.shape[2:])
            y = torch.arange(rows, device=level.device)[:, None, None] * (height // rows)
            x = torch.arange(columns, device=level.device)[None, :, None] * (width // columns)
            left, top, right, bottom = shapes.unbind(1)
            sides = (x + left) / width, (y + top) / height, (x + right) / width, (y + bottom) / height
            anchors.append(torch.stack(torch.broadcast_tensors(*sides), 3).view(-1, 4))
        return torch.cat(anchors)

    def _dense_loss(self, signals: Signals, truth: Truth, absent: Tensor | None) -> Tensor:
        levels = pyramid_of(signals)
        anchors = self._anchors(levels)
        centres = (anchors[:, :2] + anchors[:, 2:]) / 2
        cell = torch.cat([centres.new_full((1,), 1 / levels[0].shape[axis]) for axis in (3, 2)])
        return aligned_loss(signals["dense.logits"], signals["dense.boxes"], centres, cell, truth, absent)

    def encoder(self) -> nn.Module:
        return getattr(self.net.backbone, "body", self.net.backbone)


def pyramid_of(signals: Signals) -> list[Tensor]:
    return [signals[name] for index in range(len(signals)) if (name := f"pyramid.{index}") in signals]
