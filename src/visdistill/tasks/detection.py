"""A box and a class for each object."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert

from visdistill.data.catalog import Catalog, Sample
from visdistill.data.views.geometry import Placement
from visdistill.data.views.mixing import Mix
from visdistill.files import write_json
from visdistill.metrics.detection import DetectionScorer
from visdistill.structures import Boxes, Detections, Signals, Size
from visdistill.tasks.drift import Gauge, box_drift, box_rows
from visdistill.tasks.sizes import typical_size, with_area
from visdistill.tasks.task import ENCODERS_BEST_FIRST, Hardware, Piece, Predictor
from visdistill.tasks.whole_image import WholeImageTask

_LEAST_VISIBLE = 0.25
"""A box that keeps less of its area after cropping or pasting is dropped."""
_SHOWN_SCORE = 0.4


class Detection(WholeImageTask):
    name = "detection"
    scorer = DetectionScorer
    file_name = "detections.json"
    ready_score = 50
    ready_size = (384, 384)
    gauge = Gauge(box_rows, box_drift, budget=1.0, drift_a_point=4)
    output_term = MappingProxyType({"loss": "box_kd", "confidence": 0.5})
    epochs_a_view = 4
    outputs = Detections._fields
    raw_outputs = ("boxes", "class_scores")

    def defaults(self, data: Catalog, hardware: Hardware) -> dict[str, Any]:
        gpu, size = hardware == "gpu", typical_size(data)
        return {
            "teacher": "fcos/resnet50_coco",
            "student": "fcos/mobilenetv3_large_100",
            "students": [f"fcos/{name}" for name in ENCODERS_BEST_FIRST],
            "size": with_area(size, min(max(math.prod(size), 128**2), (640 if gpu else 256) ** 2)),
            "batch_size": 16 if gpu else 8,
            "steps": {"gpu": 20_000, "cpu": 800, "slow_cpu": 600}[hardware],
            "teacher_steps": {"gpu": 15_000, "cpu": 800, "slow_cpu": 300}[hardware],
            "learning_rate": 3e-3,
            "encoder_learning_rate": 1e-3,
            "augmentation": {"framing": "whole", "zoom": (0.7, 1.4), "aspect": 1.25, "colour": 0.8},
        }

    def place(
        self, samples: list[Sample], placements: list[Placement], valid: Tensor, classes: int
    ) -> list[Boxes | None]:
        height, width = valid.shape[1:]
        placed: list[Boxes | None] = []
        for sample, placement in zip(samples, placements, strict=True):
            if not isinstance(boxes := sample.target, Boxes):
                placed.append(None)
                continue
            source = sample.image.shape[1], sample.image.shape[2]
            moved = replace(boxes, xyxy=placement.move_boxes(boxes.xyxy, source, (height, width)))
            placed.append(_clip(moved, torch.tensor([0, 0, width, height])))
        return placed

    def mix(self, targets: list[Boxes | None], mix: Mix) -> list[Boxes | None]:
        assert mix.window is not None, "blends are refused for this task when the run is planned"
        top, left, height, width = mix.window
        patch = torch.tensor([left, top, left + width, top + height])
        mixed: list[Boxes | None] = []
        for own, partner in zip(targets, (targets[row] for row in mix.partners), strict=True):
            if own is None or partner is None:
                mixed.append(None)
                continue
            kept, pasted = _uncovered(own, patch), _clip(partner, patch)
            parts = ("xyxy", "labels", "crowd")
            mixed.append(
                Boxes(**{part: torch.cat([getattr(kept, part), getattr(pasted, part)]) for part in parts})
            )
        return mixed

    def loss(self, model: Any, signals: Signals, targets: list[Boxes | None]) -> Tensor:
        return model.loss(signals, targets)

    def regroup(self, output: Detections, sets: list[list[int]]) -> Detections:
        labels = torch.full_like(output.labels, -1)
        for label, members in enumerate(sets):
            labels[torch.isin(output.labels, labels.new_tensor(members))] = label
        return Detections(output.boxes, output.scores * (labels >= 0), labels)

    def answer(self, predictor: Predictor, images: Tensor, sizes: list[Size]) -> Iterator[Boxes]:
        found = (tensor.cpu() for tensor in predictor.run(images))
        for boxes, scores, labels, (height, width) in zip(*found, sizes, strict=True):
            stretch = torch.tensor([width / images.shape[3], height / images.shape[2]] * 2)
            used = scores > 0
            yield Boxes(boxes[used] * stretch, labels[used], scores[used])

    def drawable(self, prediction: Boxes) -> Boxes:
        assert prediction.scores is not None
        sure = prediction.scores >= _SHOWN_SCORE
        return Boxes(prediction.xyxy[sure], prediction.labels[sure], prediction.scores[sure])

    def write(self, pieces: Iterable[Piece], predictor: Predictor, out: Path, label_ids: bool) -> None:
        rows = [
            {
                "file_name": item.name,
                "category_id": predictor.class_ids[label],
                "category_name": predictor.classes[label],
                "bbox": [round(value, 2) for value in box],
                "score": round(score, 5),
            }
            for item, _, _, found in pieces
            for box, label, score in zip(
                box_convert(found.xyxy, "xyxy", "xywh").tolist(),
                found.labels.tolist(),
                found.scores.tolist(),
                strict=True,
            )
        ]
        write_json(out / self.file_name, rows)

    def difference(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
        if len(expected) == len(self.raw_outputs):
            return super().difference(expected, found)
        # Rounding can swap boxes of near-equal score, and so change what suppression keeps. Each image's
        # best score is safe from that, and most of the boxes must have a twin.
        (boxes, scores, _), (their_boxes, their_scores, _) = expected, found
        apart = torch.cdist(boxes, their_boxes, p=1).amin(dim=2)[scores > 0] / boxes.max().clamp(min=1)
        return max(
            super().difference([scores[:, 0]], [their_scores[:, 0]]), float(apart.median().nan_to_num())
        )

    def chance(self, data: Catalog) -> float:
        return 1


def _chosen(boxes: Boxes, xyxy: Tensor, keep: Tensor) -> Boxes:
    """Crowd regions stay marked, so that the loss takes them neither for one object nor for background."""
    crowd = torch.zeros_like(keep) if boxes.crowd is None else boxes.crowd
    return Boxes(xyxy[keep], boxes.labels[keep], crowd=crowd[keep])


def _inside(xyxy: Tensor, frame: Tensor) -> Tensor:
    return xyxy.clamp(frame[:2].repeat(2), frame[2:].repeat(2))


def _clip(boxes: Boxes, frame: Tensor) -> Boxes:
    """What shows of the boxes within an xyxy frame."""
    clipped = _inside(boxes.xyxy, frame)
    wide = (clipped[:, 2:] - clipped[:, :2] >= 1).all(dim=1)
    keep = wide & (box_area(clipped) >= _LEAST_VISIBLE * box_area(boxes.xyxy))
    return _chosen(boxes, clipped, keep)


def _uncovered(boxes: Boxes, patch: Tensor) -> Boxes:
    """What shows of the boxes around an xyxy patch. A box shrinks where one whole side of it is hidden."""
    hidden = _inside(boxes.xyxy, patch)
    reached = hidden == boxes.xyxy
    spanned = (reached[:, :2] & reached[:, 2:]).flip(1).repeat(1, 2)
    shown = torch.where(reached & spanned, hidden.roll(2, dims=1), boxes.xyxy)
    keep = box_area(hidden) <= (1 - _LEAST_VISIBLE) * box_area(boxes.xyxy)
    return _chosen(boxes, shown, keep)
