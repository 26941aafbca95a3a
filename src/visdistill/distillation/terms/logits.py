"""Terms on class logits, of whole images or of pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from visdistill import losses, ranks
from visdistill.distillation.layers.pairing import Pair
from visdistill.distillation.schedules import Temperature, Weight
from visdistill.distillation.settings import Count, Fraction, NonNegative
from visdistill.distillation.terms.base import ClassMap, Context, Setup, check_class_map
from visdistill.distillation.terms.masking import mask_for
from visdistill.distillation.terms.paired import PairedTerm
from visdistill.errors import UserError
from visdistill.losses.alignment import match_size
from visdistill.losses.masks import grid_weights
from visdistill.structures import IGNORE

_RAMP_OF_THE_PAPER = 20 / 240


class LogitTerm(PairedTerm):
    temperature: Temperature = 4.0

    default_layers = ("head",)
    needs_maps = False
    fewest_classes = 2

    def holds_logits(self, pair: Pair) -> bool:
        return True

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        self.notes.append(f"temperature {self.temperature}")
        if self.class_map:
            self.notes.append(f"on {len(self.class_map[0])} shared classes")


def hard_labels(context: Context, logits: Tensor) -> Tensor:
    """The class of each row or cell of the logits: the dominant one if mixed, `IGNORE` if unlabelled."""
    labels = context.labels
    if isinstance(labels, Tensor) and (labels.ndim, logits.ndim) == (3, 4):
        return F.interpolate(labels[:, None].float(), logits.shape[2:], mode="nearest-exact")[:, 0].long()
    if isinstance(labels, Tensor) and logits.ndim == 2 and labels.ndim <= 2:
        return labels.long() if labels.ndim == 1 else labels.argmax(dim=1).where(labels.any(dim=1), IGNORE)
    return torch.full_like(logits[:, 0], IGNORE, dtype=torch.long)


class LabelledTerm(LogitTerm):
    """A term that reads the labels, in the numbering of the shared classes."""

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        classes = self.pairs[0].student.shape[0]
        # The last entry is the one that IGNORE looks up.
        table = torch.full((classes + 1,), IGNORE)
        for shared, members in enumerate(
            self.class_map[0] if self.class_map else [[k] for k in range(classes)]
        ):
            table[list(members)] = shared
        self.register_buffer("shared_index", table, persistent=False)

    def labels(self, context: Context, logits: Tensor) -> Tensor:
        return self.get_buffer("shared_index")[hard_labels(context, logits).clamp(min=IGNORE)]


class KD(LogitTerm):
    """Softened KL. An unlabelled row counts only if the teacher's top probability reaches `threshold`."""

    name: str = "kd"
    threshold: Fraction = 0.0

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.kd(student, teacher, self.temperature_at(context), self.row_weights(teacher, context))

    def row_weights(self, teacher: Tensor, context: Context) -> Tensor | None:
        weights = grid_weights(mask_for(teacher, context), teacher)
        if not self.threshold:
            return None if weights is None else weights[:, 0]
        confident = teacher.float().softmax(dim=1).amax(dim=1) >= self.threshold
        counts = confident | (hard_labels(context, teacher) >= 0)
        return counts if weights is None else counts * weights[:, 0]


class PixelKD(KD):
    """`KD` at each pixel."""

    name: str = "pixel_kd"
    temperature: Temperature = 1.0

    needs_maps = True


class MappedKD(KD):
    """`KD` on the classes that two unlike heads share: those of the sets given here, or the `class_map`'s."""

    name: str = "mapped_kd"
    temperature: Temperature = 2.0
    student_sets: list[list[int]] | None = None
    teacher_sets: list[list[int]] | None = None

    def shared_classes(self, setup: Setup) -> ClassMap | None:
        if self.student_sets is None and self.teacher_sets is None:
            return setup.class_map
        class_map = self.student_sets or [], self.teacher_sets or []
        check_class_map(class_map)
        return class_map


class LogitStd(KD):
    """`KD` on standardised logits, whose scale then need not match."""

    name: str = "logit_std"
    weight: Weight = 9.0
    temperature: Temperature = 2.0

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        weights = self.row_weights(teacher, context)
        return losses.kd(*_standardized(student, teacher), self.temperature_at(context), weights)


class DKD(LabelledTerm):
    """Decoupled KD, on labelled rows. Its weight rises from 0 over the first `ramp` of training."""

    name: str = "dkd"
    alpha: NonNegative = 1.0
    beta: NonNegative = 8.0
    ramp: Fraction | None = None
    """By default a twelfth, or none if the length of training is unknown."""
    standardize: bool = False

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        if self.ramp and not setup.total_steps:
            raise UserError("`ramp` is a share of training, so the Distiller needs `total_steps`. Pass it.")
        self._ramp = _RAMP_OF_THE_PAPER if self.ramp is None and setup.total_steps else self.ramp
        self.notes.append(f"ramps up over {self._ramp:.0%} of training" if self._ramp else "no ramp")

    def weight_at(self, progress: float) -> float:
        return super().weight_at(progress) * (min(1.0, progress / self._ramp) if self._ramp else 1.0)

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        if self.standardize:
            student, teacher = _standardized(student, teacher)
        labels, temperature = self.labels(context, teacher), self.temperature_at(context)
        return losses.dkd(student, teacher, labels, temperature, self.alpha, self.beta, ignore_index=IGNORE)


class DIST(LogitTerm):
    """Correlations along classes and along rows.

    The commands correlate the rows of all processes. In your own loop, `gather` does that.
    """

    name: str = "dist"
    temperature: Temperature = 1.0
    inter: NonNegative = 1.0
    intra: NonNegative = 1.0
    gather: bool = False

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        temperature, mask = self.temperature_at(context), mask_for(teacher, context)
        with ranks.pooled(self.gather and self.training):
            return losses.dist(student, teacher, temperature, self.inter, self.intra, mask=mask)


class EdgeKD(LogitTerm):
    """`PixelKD` within `radius` pixels of a boundary: the labels', or else the teacher's own."""

    name: str = "edge_kd"
    temperature: Temperature = 2.0
    radius: Count = 8

    needs_maps = True

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        labels = context.labels if isinstance(context.labels, Tensor) and context.labels.ndim == 3 else None
        size = context.images.shape[2:] if labels is None else labels.shape[1:]
        predicted = F.interpolate(teacher.argmax(dim=1)[:, None].float(), size, mode="nearest-exact")[
            :, 0
        ].long()
        if context.mask is not None:
            predicted = predicted.where(context.mask, IGNORE)
        if labels is not None:
            predicted = labels.where((labels >= 0).any(dim=(1, 2), keepdim=True), predicted)
        temperature = self.temperature_at(context)
        return losses.edge_kd(
            student, teacher, predicted, temperature, self.radius, IGNORE, mask=context.mask
        )


def _standardized(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    return losses.standardize_logits(match_size(student, teacher)), losses.standardize_logits(teacher)
