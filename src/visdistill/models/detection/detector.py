"""What all detectors offer, whatever their family."""

from abc import abstractmethod
from typing import Literal, TypeAlias

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from visdistill.models.card import ModelCard
from visdistill.models.detection.geometry import overlaps, suppress, take
from visdistill.models.detection.truth import Truth, stack_truth
from visdistill.models.model import Model
from visdistill.structures import Boxes, Detections, Signals

MAX_DETECTIONS = 100
_MAX_CANDIDATES = 1000
_MIN_SCORE = 0.01
_REGIONS = 64

Extra: TypeAlias = Literal["final", "regions"]


class Detector(Model):
    """Its signals are float32, and their boxes are xyxy fractions of the image:

    - `extent`, B×4: the width, height, width and height of the images that were passed in.
    - `pyramid.0`, `pyramid.1`, ..., B×C×h×w, finest first, if it has a feature pyramid.
    - `dense.logits` B×A×K and `dense.boxes` B×A×4: each anchor's or query's answer, as one sigmoid logit a
      class. For a two-stage detector these are the proposal head's, with K = 1.

    `extras` names what a teacher adds to those, as they cost time:

    - `final`: `final.boxes` B×D×4, `final.scores` B×D and `final.labels` B×D (int64), its finished answer.
    - `regions`: `regions.boxes` B×R×4 and `regions.logits` B×R×(1 + K), softmax logits with background first.
    """

    nms_iou: float | None = None

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__(net, card)
        self.extras: set[Extra] = set()

    @abstractmethod
    def _run(self, prepared: Tensor) -> Signals: ...

    @abstractmethod
    def _loss(self, signals: Signals, truth: Truth, known: Tensor | None) -> Tensor: ...

    def signals(self, images: Tensor) -> Signals:
        signals = self._own_signals(images)
        for extra in sorted(self.extras):
            signals |= {f"{extra}.{name}": value for name, value in self._extra(extra, signals).items()}
        return signals

    def _own_signals(self, images: Tensor) -> Signals:
        signals = self._run(self.prepare(images))
        width, height = (self.mean.new_ones(images.shape[0]) * images.shape[axis] for axis in (3, 2))
        return signals | {"extent": torch.stack([width, height, width, height], 1)}

    def _extra(self, extra: Extra, signals: Signals) -> Signals:
        if extra == "final":
            return self._final(signals)._asdict()
        boxes, logits = self._regions(signals, _REGIONS)
        return {"boxes": boxes, "logits": logits}

    def loss(self, signals: Signals, targets: list[Boxes | None], known: Tensor | None = None) -> Tensor:
        """Boxes are in the pixels passed to `signals`. An image whose target is `None` adds nothing.

        `known` (K, bool) limits the loss to the classes that the targets could have held.
        """
        return self._loss(signals, stack_truth(targets, signals["extent"]), known)

    def forward(self, images: Tensor | Image.Image) -> Detections:
        """Raw pixels B×C×H×W, of any size, to 100 rows an image."""
        signals = self._own_signals(self.as_batch(images))
        boxes, scores, labels = self._final(signals)
        return Detections(boxes * signals["extent"][:, None], scores, labels)

    def raw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """B×A×4 boxes in the pixels passed in and B×A×K class scores, before non-maximum suppression."""
        signals = self._own_signals(images)
        return signals["dense.boxes"].clamp(0, 1) * signals["extent"][:, None], signals[
            "dense.logits"
        ].sigmoid()

    def score_regions(self, signals: Signals, regions: Tensor) -> Tensor:
        """B×R×(1 + K) softmax logits for B×R×4 regions, background first.

        A dense head cannot look at a given region, so the anchor whose box is most like it answers.
        """
        nearest = overlaps(regions, signals["dense.boxes"].detach()).max(2).indices
        return _with_background(take(signals["dense.logits"], nearest))

    def _regions(self, signals: Signals, count: int) -> tuple[Tensor, Tensor]:
        indices = distinct_anchors(signals, count, iou=0.7, among=_MAX_CANDIDATES)
        return take(signals["dense.boxes"], indices), _with_background(take(signals["dense.logits"], indices))

    def _candidates(self, signals: Signals) -> Detections:
        """The likeliest pairs of a box and a class."""
        scores, anchors, labels = best_pairs(signals["dense.logits"].sigmoid())
        return Detections(take(signals["dense.boxes"], anchors), scores, labels)

    def _final(self, signals: Signals) -> Detections:
        boxes, scores, labels = self._candidates(signals)
        boxes = boxes.clamp(0, 1)
        if self.nms_iou is None:
            boxes, scores, labels = (part[:, :MAX_DETECTIONS] for part in (boxes, scores, labels))
            kept = (scores > _MIN_SCORE).to(scores.dtype)
        else:
            apart = boxes + 2 * labels[..., None]  # boxes of different classes never meet
            indices, kept = suppress(apart, scores, self.nms_iou, MAX_DETECTIONS, _MIN_SCORE)
            boxes, scores, labels = take(boxes, indices), scores.gather(1, indices), labels.gather(1, indices)
        missing = (0, MAX_DETECTIONS - scores.shape[1])
        return Detections(
            F.pad(boxes * kept[..., None], (0, 0, *missing)),
            F.pad(scores * kept, missing),
            F.pad(labels * kept.long(), missing),
        )


def best_pairs(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The highest of B×A×K scores, with their positions along A and along K."""
    _, anchors, classes = scores.shape
    best, indices = scores.flatten(1).topk(min(_MAX_CANDIDATES, anchors * classes))
    return best, indices // classes, indices % classes


def distinct_anchors(signals: Signals, count: int, iou: float, among: int) -> Tensor:
    """B×count indices of the best anchors with unlike boxes. If too few are unlike, repeats fill the rest."""
    logits = signals["dense.logits"].detach().amax(2)
    logits, best = logits.topk(min(among, logits.shape[1]))
    boxes = take(signals["dense.boxes"].detach(), best).clamp(0, 1)
    return best.gather(1, suppress(boxes, logits.sigmoid(), iou, count, floor=0.0)[0])


def _with_background(logits: Tensor) -> Tensor:
    # A sigmoid is a softmax against a logit of 0.
    return F.pad(logits, (1, 0))
