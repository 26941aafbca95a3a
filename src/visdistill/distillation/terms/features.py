"""Terms that compare feature maps place by place."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from visdistill import losses, ranks
from visdistill.distillation.schedules import Temperature, Weight
from visdistill.distillation.settings import Fraction
from visdistill.distillation.terms.base import Context, Setup
from visdistill.distillation.terms.masking import blanked, mask_for
from visdistill.distillation.terms.paired import FeatureTerm
from visdistill.losses.alignment import match_size


class Hint(FeatureTerm):
    """FitNets: the squared error of the adapted student's features."""

    name: str = "hint"
    normalize: Literal["none", "per_channel", "per_pixel"] = "none"

    default_layers: ClassVar[tuple[str, ...]] = ("middle",)
    adapts = "always"
    needs_maps = False

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.hint(student, teacher, self.normalize, mask=mask_for(teacher, context))


class MultiHint(Hint):
    """`Hint` on three stages, weighted 1, 4 and 8."""

    name: str = "multi_hint"

    default_layers = ("shallow", "middle", "last")

    def default_weights(self) -> list[float]:
        return [1.0, 4.0, 8.0]


class CWD(FeatureTerm):
    """KL over the positions of each channel. The weight defaults to 3 on logits and 50 on features."""

    name: str = "cwd"
    weight: Weight | None = None  # type: ignore[assignment]
    temperature: Temperature = 4.0

    default_layers = ("head",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight is None:
            on_logits = {name for names in self.named_layers() for name in names} <= {"head", "logits"}
            self.weight = 3.0 if on_logits else 50.0

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.cwd(student, teacher, self.temperature_at(context), mask=context.mask)


class CSNKL(FeatureTerm):
    """`CWD` on the branches of an ASPP, each pixel standardised across its channels."""

    name: str = "csn_kl"
    preset: Literal["default", "remote_sensing"] = "default"

    default_layers = ("aspp",)

    def default_weights(self) -> list[float]:
        return list(losses.CSN_PRESETS[self.preset])

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.csn_kl([student], [teacher], [1.0], mask=context.mask)


class PKD(FeatureTerm):
    """The squared error of standardised channels.

    The commands standardise them over all processes. In your own loop, `gather` does that.
    """

    name: str = "pkd"
    weight: Weight = 6.0
    gather: bool = False

    default_layers = ("pyramid",)

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        with ranks.pooled(self.gather and self.training):
            return losses.pkd(student, teacher, mask=context.mask)


class L2SSIM(FeatureTerm):
    """Squared error blended with each channel's structural similarity."""

    name: str = "l2_ssim"
    alpha: Fraction = 0.7

    default_layers = ("shallow",)

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        student = match_size(student, teacher)
        return losses.l2_ssim(blanked(student, context), blanked(teacher, context), self.alpha)


class MGD(FeatureTerm):
    """Rebuilds the teacher's map from the student's, of which the share `lam` is masked."""

    name: str = "mgd"
    weight: Weight = 2e-5
    lam: Annotated[float, Field(ge=0, lt=1)] = 0.75
    mode: Literal["spatial", "channel"] = "spatial"

    default_layers = ("decoder",)

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        self.rebuilders = nn.ModuleList(losses.MGDGenerator(self.channels(pair)) for pair in self.pairs)

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        def rebuild(masked: Tensor) -> Tensor:
            return blanked(self.rebuilders[index](masked), context)

        teacher = blanked(teacher, context)
        return losses.mgd(student, teacher, rebuild, lam=self.lam, mode=self.mode, rng=self.generator)
