"""Terms on what is alike within each network: where it looks, which channels and places go together."""

from math import prod
from typing import ClassVar, Literal

import torch
from torch import Tensor

from visdistill import losses
from visdistill.distillation.layers.pairing import Pairs, pair_attention
from visdistill.distillation.schedules import Weight
from visdistill.distillation.settings import Count, Positive
from visdistill.distillation.terms.base import Context, Setup
from visdistill.distillation.terms.masking import blanked
from visdistill.distillation.terms.paired import Adapts, FeatureTerm


class _RelationTerm(FeatureTerm):
    """Needs no adapter, and takes no mask."""

    adapts: ClassVar[Adapts] = "never"

    def tensors(self, index: int, context: Context) -> tuple[Tensor, Tensor]:
        student, teacher = super().tensors(index, context)
        return blanked(student, context), blanked(teacher, context)


class AT(_RelationTerm):
    """Attention transfer: where the features are strong."""

    name: str = "at"
    norm: Literal["l2", "l1"] = "l2"
    reduction: Literal["sum", "mean"] = "sum"

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.at(student, teacher, self.norm, self.reduction)


class Gram(_RelationTerm):
    """The cosines between channels."""

    name: str = "gram"

    adapts = "widths"

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.gram(student, teacher)


class Orthogonality(_RelationTerm):
    """How redundant the channels are."""

    name: str = "orthogonality"

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.orthogonality(student, teacher)


class Pairwise(_RelationTerm):
    """The cosines between places, pooled by `window`, or by the share `scale` of each side."""

    name: str = "pairwise"
    weight: Weight = 10.0
    window: Count | tuple[Count, Count] = 2
    scale: Positive | None = None

    default_layers = ("decoder",)

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.pairwise(student, teacher, self.window, self.scale)


class Spectral(_RelationTerm):
    """The teacher's grouping of regions."""

    name: str = "spectral"
    clusters: Count = 8
    tau: Positive = 0.1
    max_grid: Count = 16

    default_layers = ("decoder",)

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        return losses.spectral(student, teacher, self.clusters, self.tau, self.max_grid)


class SinkhornAttention(_RelationTerm):
    """Balanced attention between queries and keys, pooled down to `max_scores` scores an image."""

    name: str = "sinkhorn_attention"
    iterations: Count = 5
    distance: Literal["squared", "wasserstein"] = "squared"
    cosine: bool = False
    max_scores: Count = 2**20

    default_layers = ("attention",)
    warps = False

    def match(self, setup: Setup, student: str, teacher: str) -> Pairs:
        return pair_attention(setup.student, setup.teacher, student, teacher)

    @property
    def key_count(self) -> int:
        """How many keys the first pair has in common on the example, before `max_scores` applies."""
        student, teacher = self.pairs[1]
        return prod(map(min, student.shape[1:], teacher.shape[1:]))

    def forward(self, context: Context) -> Tensor:
        values = []
        for index in range(0, len(self.pairs), 2):
            queries, keys = self.tensors(index, context), self.tensors(index + 1, context)
            value = losses.sinkhorn_attention(
                queries[0],
                keys[0],
                queries[1],
                keys[1],
                self.iterations,
                self.distance,
                cosine=self.cosine,
                max_scores=self.max_scores,
            )
            values.append(self.pair_weights[index] * value)
        return torch.stack(values).sum()
