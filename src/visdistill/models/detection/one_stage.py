"""FCOS and RetinaNet."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import FCOS, RetinaNet

from visdistill.models.card import ModelCard
from visdistill.models.detection.anchored import AnchoredDetector
from visdistill.models.detection.geometry import decode
from visdistill.models.detection.truth import Truth
from visdistill.structures import Signals


class OneStageDetector(AnchoredDetector):
    def __init__(self, net: FCOS | RetinaNet, card: ModelCard) -> None:
        super().__init__(net, card, net.anchor_generator)
        self.nms_iou = net.nms_thresh

    def _dense_head(self, levels: list[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast():
            outputs = self.net.head(levels)
        # By torchvision's custom there may be one more output, the first, which is never used.
        logits = outputs["cls_logits"][..., -len(self.card.classes) :].float()
        if "bbox_ctrness" in outputs:
            logits = _geometric_mean(logits, outputs["bbox_ctrness"].float())
        return logits, decode(self.net.box_coder, outputs["bbox_regression"].float(), anchors)

    def _loss(self, signals: Signals, truth: Truth, known: Tensor | None) -> Tensor:
        return self._dense_loss(signals, truth, known)


def _geometric_mean(first: Tensor, second: Tensor) -> Tensor:
    """The logit of √(σ(first)·σ(second)): FCOS's score, from its class and centre-ness logits."""
    log_score = -(F.softplus(-first) + F.softplus(-second)) / 2 - 1e-6
    return log_score - torch.log(1 - log_score.exp())
