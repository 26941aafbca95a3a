"""COCO mean average precision."""

from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from torchvision.ops import box_area, box_convert, box_iou

from visdistill.structures import Boxes, Scores

_IOU_50, _IOU_75 = 0, 5
"""Positions among COCO's thresholds 0.50, 0.55, ..., 0.95."""


class DetectionScorer:
    """Collects a split image by image. Predictions and targets are in the same pixels."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self._images = 0
        self._predictions: list[dict[str, Any]] = []
        self._targets: list[dict[str, Any]] = []

    def update(self, prediction: Boxes, target: Boxes) -> None:
        if prediction.scores is None:
            raise ValueError("Predicted boxes need scores.")
        self._images += 1
        for record, score in zip(self._records(prediction), prediction.scores.tolist(), strict=True):
            if score > 0:  # a detector pads its answer with rows of score 0
                self._predictions.append(record | {"score": score})

        for index, record in enumerate(self._records(target)):
            if target.crowd is not None and target.crowd[index]:
                self._targets.append(record | {"iscrowd": 1})
            elif target.difficult is not None and target.difficult[index]:
                # COCO ignores an object outside every size range, but lets it absorb only one detection.
                # VOC forgives them all, so there is a copy for each detection that could match.
                overlaps = box_iou(target.xyxy[index, None].cpu(), prediction.xyxy.cpu())
                self._targets += [record | {"area": -1.0}] * int((overlaps > 0.49).sum())
            else:
                self._targets.append(record)

    def result(self) -> Scores:
        evaluation = COCOeval_faster(self._dataset(self._targets), self._dataset(self._predictions), "bbox")
        evaluation.params.maxDets = [100]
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
        return Scores("map", _percent(overall) or 0.0, per_class, details)

    def _records(self, boxes: Boxes) -> list[dict[str, Any]]:
        xyxy = boxes.xyxy.detach().cpu().double()
        areas = box_area(xyxy) if boxes.areas is None else boxes.areas
        columns = box_convert(xyxy, "xyxy", "xywh").tolist(), boxes.labels.tolist(), areas.double().tolist()
        return [
            {"image_id": self._images, "category_id": label + 1, "bbox": box, "area": area, "iscrowd": 0}
            for box, label, area in zip(*columns, strict=True)
        ]

    def _dataset(self, records: list[dict[str, Any]]) -> COCO:
        return COCO(
            {
                "images": [{"id": index + 1} for index in range(self._images)],
                "categories": [{"id": index + 1} for index in range(len(self.classes))],
                "annotations": [record | {"id": index + 1} for index, record in enumerate(records)],
            }
        )


def _percent(precision: np.ndarray) -> float | None:
    present = precision[precision >= 0]
    return 100 * float(present.mean()) if present.size else None
