"""COCO mean average precision."""

from collections import Counter
from typing import Self

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from torchvision.ops import box_area, box_convert, box_iou

from visdistill.metrics.matches import MOST_DETECTIONS, ROW, Matches
from visdistill.metrics.tallies import SMALL_AREA
from visdistill.structures import Boxes, Scores, Tally

_IOU_50, _IOU_75 = 0, 5
"""Positions among COCO's thresholds 0.50, 0.55, ..., 0.95."""


class DetectionScorer:
    """Collects a split image by image. Predictions and targets are in the same pixels."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self._found: list[np.ndarray] = []
        self._truth: list[np.ndarray] = []

    def update(self, prediction: Boxes, target: Boxes) -> None:
        if prediction.scores is None:
            raise ValueError("Predicted boxes need scores.")
        found, truth = _rows(prediction), _rows(target)
        self._found.append(found[found["score"] > 0])  # a detector pads its answer with rows of score 0
        if target.difficult is not None:
            # COCO ignores an object outside every size range, but lets it absorb only one detection.
            # VOC forgives them all, so there is a copy for each detection that could match.
            difficult = target.difficult.cpu().numpy().astype(bool) & ~truth["crowd"]
            truth["area"][difficult] = -1
            near = (box_iou(target.xyxy.cpu(), prediction.xyxy.cpu()) > 0.49).sum(1).numpy()
            truth = truth.repeat(np.where(difficult, near, 1))
        self._truth.append(truth)

    def absorb(self, other: Self) -> None:
        """Appends another scorer's images."""
        self._found += other._found
        self._truth += other._truth

    def result(self) -> Scores:
        evaluation = COCOeval_faster(self._dataset(self._truth), self._dataset(self._found), "bbox")
        evaluation.params.maxDets = [MOST_DETECTIONS]
        evaluation.evaluate()
        evaluation.accumulate()
        # threshold × recall × class × size (all, small, medium, large); -1 where there is no object
        precision = np.asarray(evaluation.eval["precision"])[..., -1]
        overall = precision[..., 0]
        per_class = {name: _percent(overall[..., index]) for index, name in enumerate(self.classes)}
        details = {
            "map50": _percent(overall[_IOU_50]) or 0.0,
            "map75": _percent(overall[_IOU_75]) or 0.0,
            "map_small": _percent(precision[..., 1]),
            "map_medium": _percent(precision[..., 2]),
            "map_large": _percent(precision[..., 3]),
            "precision_recall": {
                name: overall[_IOU_50, :, index].round(4).tolist()
                for index, name in enumerate(self.classes)
                if per_class[name] is not None
            },
        }
        objects = Counter(
            label for rows in self._truth for label in rows["label"][rows["area"] >= 0].tolist()
        )
        labels = {name: objects[index] for index, name in enumerate(self.classes)}
        images = list(zip(self._found, self._truth, strict=True))
        tallies: dict[str, Tally] = {"all": Matches(images), "small_objects": Matches(images, SMALL_AREA)}
        return Scores("map", _percent(overall) or 0.0, per_class, details, labels, tallies)

    def _dataset(self, images: list[np.ndarray]) -> COCO:
        records = (
            {"image_id": image, "category_id": label + 1, "bbox": box}
            | {"area": area, "score": score, "iscrowd": int(crowd)}
            for image, rows in enumerate(images, start=1)
            for box, label, area, score, crowd in zip(
                *(rows[name].tolist() for name in ROW.names), strict=True
            )
        )
        return COCO(
            {
                "images": [{"id": index + 1} for index in range(len(images))],
                "categories": [{"id": index + 1} for index in range(len(self.classes))],
                "annotations": [record | {"id": index + 1} for index, record in enumerate(records)],
            }
        )


def _rows(boxes: Boxes) -> np.ndarray:
    xyxy = boxes.xyxy.detach().cpu().double()
    columns = {
        "xywh": box_convert(xyxy, "xyxy", "xywh"),
        "label": boxes.labels,
        "area": box_area(xyxy) if boxes.areas is None else boxes.areas,
        "score": boxes.scores,
        "crowd": boxes.crowd,
    }
    rows = np.zeros(len(xyxy), ROW)
    for name, values in columns.items():
        if values is not None:
            rows[name] = values.detach().cpu().double().numpy()
    return rows


def _percent(precision: np.ndarray) -> float | None:
    present = precision[precision >= 0]
    return 100 * float(present.mean()) if present.size else None
