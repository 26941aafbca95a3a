"""Focal and global distillation of a detector's pyramid."""

from typing import ClassVar, Literal

from torch import Tensor, nn

from visdistill import losses
from visdistill.distillation.settings import NonNegative, Positive
from visdistill.distillation.terms.base import Context, Setup
from visdistill.distillation.terms.detection import targets_of
from visdistill.distillation.terms.paired import PairedTerm
from visdistill.models.detection.two_stage import TwoStageDetector


class FGD(PairedTerm):
    """Yang et al. 2022. `preset` follows the teacher's family unless given, and the four factors override it.

    An unlabelled image is all background.
    """

    name: str = "fgd"
    preset: Literal["one_stage", "two_stage"] | None = None
    temperature: Positive = 0.5
    alpha: NonNegative | None = None
    beta: NonNegative | None = None
    gamma: NonNegative | None = None
    lam: NonNegative | None = None

    default_layers: ClassVar[tuple[str, ...]] = ("pyramid",)
    warps: ClassVar[bool] = False

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        preset = self.preset or (
            "two_stage" if isinstance(setup.teacher.model, TwoStageDetector) else "one_stage"
        )
        given = {key: getattr(self, key) for key in ("temperature", *losses.FGD_PRESETS[preset])}
        settings = {key: value for key, value in given.items() if value is not None}
        widths = [pair.teacher.shape[0] for pair in self.pairs]
        self.levels = nn.ModuleList(losses.FGD(width, width, preset, **settings) for width in widths)
        self.notes.append(f"preset {preset}")

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        boxes = [student.new_zeros(0, 4) if target is None else target.xyxy for target in targets_of(context)]
        return self.levels[index](student, teacher, boxes, context.images.shape[2:])
