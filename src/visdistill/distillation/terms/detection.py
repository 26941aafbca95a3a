"""Teaching a detector through its teacher's regions and final boxes."""

from typing import ClassVar, cast

import torch
from torch import Tensor

from visdistill import losses
from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.taps import evaluating
from visdistill.distillation.layers.trace import Trace
from visdistill.distillation.schedules import Temperature, value_at
from visdistill.distillation.settings import Fraction
from visdistill.distillation.terms.base import Context, Setup, Term
from visdistill.errors import UserError
from visdistill.models.detection.detector import Detector, Extra
from visdistill.models.detection.geometry import overlaps, take
from visdistill.models.detection.truth import stack_truth
from visdistill.models.detection.two_stage import TwoStageDetector
from visdistill.structures import Boxes


class DetectorTerm(Term):
    """Knows which of the J shared classes each model's classes belong to."""

    warps: ClassVar[bool] = False

    def bind(self, setup: Setup) -> None:
        ours, theirs = (_detector(trace).card.classes for trace in (setup.student, setup.teacher))
        if setup.class_map is None and ours != theirs:
            raise UserError(
                "The student and the teacher name different classes. Fine-tune the teacher on these classes, "
                "or give a `class_map` of those that they share."
            )
        sets = setup.class_map or ([[index] for index in range(len(ours))],) * 2
        self.shared = len(sets[0])
        self.student_groups: Tensor
        self.teacher_groups: Tensor
        for side, classes, members in zip(("student", "teacher"), (ours, theirs), sets, strict=True):
            if (highest := max(map(max, members))) >= len(classes):
                raise UserError(f"`class_map` names class {highest}, but the {side} has only {len(classes)}.")
            # 0 for a class that is not shared, else 1 to J.
            group_of = {index: group for group, indices in enumerate(members, 1) for index in indices}
            groups = torch.tensor([group_of.get(index, 0) for index in range(len(classes))])
            self.register_buffer(f"{side}_groups", groups, persistent=False)

    def need_extra(self, setup: Setup, extra: Extra) -> None:
        """Makes the teacher add its final boxes or its regions to its signals."""
        teacher = _detector(setup.teacher)
        teacher.extras.add(extra)
        with evaluating(teacher):
            signals = teacher.signals(setup.example[:1].to(teacher.mean.device))
        names = [name for name in signals if name.startswith(f"{extra}.")]
        self.teacher_layers += [Layer(name, tuple(signals[name].shape[1:]), source=name) for name in names]

    def final_boxes(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The teacher's B×D×4 boxes, their scores (0 unless the class is shared) and their shared classes."""
        groups = self.teacher_groups[context.teacher["final.labels"].long()]
        scores = context.teacher["final.scores"].float() * (groups > 0)
        return context.teacher["final.boxes"].float(), scores, (groups - 1).clamp(min=0)


class RoIKD(DetectorTerm):
    """Both models classify the teacher's proposals, each weighted by its best IoU with a true box.

    A one-stage teacher proposes its best boxes, and a one-stage student answers from the anchor whose box is
    nearest. Classes that are not shared count as background.
    """

    name: str = "roi_kd"
    temperature: Temperature = 2.0
    floor: Fraction = 0.1

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        self.need_extra(setup, "regions")
        for trace in (setup.student, setup.teacher):
            if not isinstance(trace.model, TwoStageDetector):
                self.notes.append(
                    f"fallback: the {trace.side} has no region head, so its dense head stands in"
                )

    def forward(self, context: Context) -> Tensor:
        regions = context.teacher["regions.boxes"].float()
        student = cast(Detector, context.model).score_regions(context.student, regions)
        teacher = context.teacher["regions.logits"].float()
        truth = stack_truth(targets_of(context), context.student["extent"])
        iou = (overlaps(regions, truth.boxes) * truth.real[:, None]).amax(2)
        return losses.roi_kd(
            self._summed(student, self.student_groups),
            self._summed(teacher, self.teacher_groups),
            iou.flatten(),
            value_at(self.temperature, context.progress),
            self.floor,
        )

    def _summed(self, logits: Tensor, groups: Tensor) -> Tensor:
        """B×R×(1 + K) softmax logits to (B·R)×(1 + J) log-probabilities."""
        logits = logits.flatten(0, 1)
        groups = torch.nn.functional.pad(groups, (1, 0)).expand_as(logits)
        blank = logits.new_zeros(len(logits), 1 + self.shared)
        peaks = blank.scatter_reduce(1, groups, logits.detach(), "amax", include_self=False)
        return blank.scatter_add(1, groups, (logits - peaks.gather(1, groups)).exp()).log() + peaks


class BoxKD(DetectorTerm):
    """The student's own loss, with the teacher's confident boxes as the labels. It needs no true labels."""

    name: str = "box_kd"
    confidence: Fraction = 0.5

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        self.need_extra(setup, "final")
        if any(len(members) > 1 for members in (setup.class_map or [()])[0]):
            raise UserError(
                "A teacher's box cannot tell apart student classes that share one set of `class_map`."
            )
        self.student_classes: Tensor
        order = self.student_groups.argsort(stable=True)[-self.shared :]
        self.register_buffer("student_classes", order, persistent=False)

    def forward(self, context: Context) -> Tensor:
        boxes, scores, classes = self.final_boxes(context)
        scores, order = scores.sort(descending=True)
        boxes = take(boxes, order) * context.student["extent"][:, None]
        labels = self.student_classes[classes.gather(1, order)]
        counts = (scores > self.confidence).sum(1).tolist()
        targets: list[Boxes | None] = [Boxes(boxes[i, :n], labels[i, :n]) for i, n in enumerate(counts)]
        return cast(Detector, context.model).loss(context.student, targets, known=self.student_groups > 0)


def targets_of(context: Context) -> list[Boxes | None]:
    return context.labels if isinstance(context.labels, list) else [None] * len(context.images)


def _detector(trace: Trace) -> Detector:
    if not isinstance(trace.model, Detector):
        raise UserError(
            f"It is for detectors, and the {trace.side} is none. Use `visdistill.load`, or another term."
        )
    return trace.model
