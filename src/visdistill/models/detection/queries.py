"""transformers' detectors, such as DETR, in which each query names one object."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from visdistill.errors import UserError
from visdistill.models.detection.detector import Detector
from visdistill.models.detection.truth import Truth
from visdistill.structures import Signals

_SIMPLE_LOSSES = ("ForObjectDetectionLoss", "DeformableDetrForObjectDetectionLoss")
"""These take the last layer's logits and boxes. The others need outputs that exist only inside the model."""


class QueryDetector(Detector):
    """It has no pyramid, and needs no non-maximum suppression. `queries.logits` are the head's own."""

    net: Any

    def _run(self, prepared: Tensor) -> Signals:
        with self.autocast():
            outputs = self.net(pixel_values=prepared)
        own = logits = outputs.logits.float()
        if own.shape[2] > len(self.card.classes):  # a softmax, whose last output is "no object"
            shares = own.softmax(2).clamp(1e-30, 1 - 1e-6)
            logits = shares.log() - (1 - shares).log()
        boxes = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")
        return {
            "dense.logits": logits[..., : len(self.card.classes)],
            "dense.boxes": boxes,
            "queries.logits": own,
        }

    def _loss(self, signals: Signals, truth: Truth, known: Tensor | None) -> Tensor:
        self._check_trainable(known)
        logits = signals["queries.logits"]
        predicted = box_convert(signals["dense.boxes"], "xyxy", "cxcywh")
        targets = [
            {"class_labels": labels[real], "boxes": box_convert(boxes[real], "xyxy", "cxcywh")}
            for boxes, labels, real, _, labelled in zip(*truth, strict=True)
            if labelled
        ]
        if not targets:
            return 0 * (logits.sum() + predicted.sum())
        rows = truth.labelled
        return self.net.loss_function(logits[rows], targets, logits.device, predicted[rows], self.net.config)[
            0
        ]

    def _check_trainable(self, known: Tensor | None) -> None:
        name = self.card.architecture
        if self.net.loss_function.__name__ not in _SIMPLE_LOSSES:
            raise UserError(f"{name} can teach but not learn here. Fine-tune it with transformers first.")
        if known is not None and not torch.all(known):
            raise UserError(f"{name} cannot learn from boxes that cover only some classes. Drop box_kd.")

    def encoder(self) -> nn.Module:
        return getattr(self.net.base_model, "backbone", self.net.base_model)
