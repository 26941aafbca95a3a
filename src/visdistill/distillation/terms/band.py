"""A term that needs no teacher: some of the student's channels follow a band of the image."""

from dataclasses import field

from pydantic import NonNegativeInt
from torch import Tensor

from visdistill import losses
from visdistill.distillation.layers.roles import find
from visdistill.distillation.schedules import Weight
from visdistill.distillation.settings import Count
from visdistill.distillation.terms.base import Context, Setup, Term
from visdistill.distillation.terms.masking import blanked
from visdistill.errors import UserError


class NIR(Term):
    """The `k` channels that correlate best with the images' band number `band`, from 0, do so more."""

    student: str = field(default="aspp", kw_only=False)
    """Of several layers, such as an ASPP's branches, the first is taken."""
    name: str = "nir"
    weight: Weight = 0.3
    band: NonNegativeInt = 3
    k: Count = 3

    def bind(self, setup: Setup) -> None:
        if self.band >= (bands := setup.example.shape[1]):
            raise UserError(f"`band` is {self.band}, but the images have only the bands 0 to {bands - 1}.")
        layers, fallback = find(setup.student, self.student)
        self.student_layers = layers[:1]
        if not layers[0].is_map:
            raise UserError(f"It works on a C×H×W map, and {layers[0]} is not one. Choose another layer.")
        self.notes.append(f"{layers[0]} <- band {self.band}")
        if fallback:
            self.notes.append(f"fallback: {fallback}, so {layers[0].name} stands in")

    def forward(self, context: Context) -> Tensor:
        features, band = context.student[self.student_layers[0].name], context.images[:, self.band, None]
        return losses.nir(_centred(features, context), _centred(band, context), self.k)


def _centred(maps: Tensor, context: Context) -> Tensor:
    """Padding takes the mean of the valid cells, where it adds nothing to a correlation."""
    maps = maps.float()
    if context.mask is None:
        return maps
    cells = blanked(maps.new_ones(maps[:, :1].shape), context).sum(dim=(2, 3), keepdim=True).clamp(min=1)
    return blanked(maps - blanked(maps, context).sum(dim=(2, 3), keepdim=True) / cells, context)
