"""Class-logit distillation in a detector's dense head."""

import math

import torch
from torch import Tensor

from visdistill import losses, ranks
from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.trace import Trace
from visdistill.distillation.schedules import Temperature, value_at
from visdistill.distillation.terms.base import Context, Setup
from visdistill.distillation.terms.detection import DetectorTerm
from visdistill.models.detection.geometry import overlaps
from visdistill.models.detection.one_stage import OneStageDetector
from visdistill.models.detection.two_stage import TwoStageDetector
from visdistill.models.resizing import resize
from visdistill.structures import Size

_ABSENT = -1e4
"""The logit of what cannot happen."""


class HeadKD(DetectorTerm):
    """A two-way KL for each class at each place of the dense head, weighted to where either sees an object.

    Two one-stage heads are compared map by map. In any other pair the places do not correspond, so each of
    the student's boxes aims at the score of the teacher's nearest final box, times their IoU.
    """

    name: str = "head_kd"
    temperature: Temperature = 2.0

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        traces = setup.student, setup.teacher
        self.by_maps = all(isinstance(trace.model, OneStageDetector) for trace in traces)
        if self.by_maps:
            self.student_grids, self.teacher_grids = map(_grids, traces)
            shape = setup.teacher.signals["dense.logits"].shape
            self.teacher_layers.append(Layer("dense.logits", shape, source="dense.logits"))
        else:
            self.need_extra(setup, "final")
            self.notes.append(
                "fallback: the heads have no class maps in common, so the teacher's boxes stand in"
            )

    def forward(self, context: Context) -> Tensor:
        student, teacher = self._from_maps(context) if self.by_maps else self._from_boxes(context)
        # Squared, or thousands of background places at 0.02 would outweigh the few on an object.
        weights = torch.maximum(student.detach(), teacher).sigmoid().square().flatten()
        temperature = value_at(self.temperature, context.progress)
        mean = losses.binary_kd(student.reshape(-1, 1), teacher.reshape(-1, 1), temperature, weights)
        (total,) = ranks.summed(weights.sum())
        return mean * total.clamp(max=1)  # a batch with no object must not magnify its background

    def _from_maps(self, context: Context) -> tuple[Tensor, Tensor]:
        ours = self._best_of_groups(context.student["dense.logits"], self.student_groups)
        theirs = self._best_of_groups(context.teacher["dense.logits"].float(), self.teacher_groups)
        maps = _as_maps(theirs, self.teacher_grids)
        targets = []
        for grid in self.student_grids:
            # Not by stride: at another input size, the same objects fall to the level with the same grid.
            gaps = [abs(math.log(math.prod(other) / math.prod(grid))) for other in self.teacher_grids]
            targets.append(resize(maps[gaps.index(min(gaps))], grid))
        return _joined(_as_maps(ours, self.student_grids)), _joined(targets)

    def _from_boxes(self, context: Context) -> tuple[Tensor, Tensor]:
        boxes, scores, classes = self.final_boxes(context)
        iou = overlaps(context.student["dense.boxes"].detach(), boxes)
        student = context.student["dense.logits"]
        if isinstance(context.model, TwoStageDetector):  # its proposals have no class
            teacher = (iou * scores[:, None]).amax(2, keepdim=True).logit(1e-3)
            # Objects that the teacher does not know must not be unlearned.
            return student, torch.where(self.student_groups.all(), teacher, teacher.maximum(student.detach()))
        student = self._best_of_groups(student, self.student_groups)
        chances = torch.zeros_like(student).scatter_reduce(
            2, classes[:, None].expand_as(iou), iou * scores[:, None], "amax"
        )
        return student, chances.logit(1e-3)

    def _best_of_groups(self, logits: Tensor, groups: Tensor) -> Tensor:
        """B×A×K sigmoid logits to B×A×J."""
        merged = logits.new_full((*logits.shape[:2], 1 + self.shared), _ABSENT)
        return merged.scatter_reduce(2, groups.expand_as(logits), logits, "amax")[..., 1:]


def _grids(trace: Trace) -> list[Size]:
    return [(layer.shape[1], layer.shape[2]) for layer in trace.named_signals("pyramid")]


def _as_maps(logits: Tensor, grids: list[Size]) -> list[Tensor]:
    """B×A×J as one B×J×h×w map a level, with the best of each cell's anchors."""
    cells = [math.prod(grid) for grid in grids]
    levels = logits.unflatten(1, (sum(cells), -1)).amax(2).transpose(1, 2).split(cells, 2)
    return [level.unflatten(2, grid) for level, grid in zip(levels, grids, strict=True)]


def _joined(maps: list[Tensor]) -> Tensor:
    return torch.cat([level.flatten(2) for level in maps], 2)
