"""The base of the terms that compare layers of the student with layers of the teacher."""

from dataclasses import field
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from visdistill import losses
from visdistill.distillation.layers.pairing import Pair, Pairs, pair_layers
from visdistill.distillation.schedules import value_at
from visdistill.distillation.settings import NonNegative
from visdistill.distillation.terms.adapter import Adapter, widths_differ
from visdistill.distillation.terms.base import ClassMap, Context, Setup, Term
from visdistill.errors import UserError

Names: TypeAlias = str | list[str] | None
Adapts: TypeAlias = Literal["always", "widths", "never"]


class PairedTerm(Term):
    """A weighted sum of `compare` over pairs of layers.

    `layers` names what both models have; `student` and `teacher` name each side apart. One side alone
    stands for both. `weights` has one number for each name, or for each pair that the names resolve to.
    """

    student: Names = None
    teacher: Names = None
    layers: Names = None
    weights: list[NonNegative] | None = None

    default_layers: ClassVar[tuple[str, ...]] = ("last",)
    adapts: ClassVar[Adapts] = "widths"
    """When features pass through an adapter. Logits never do."""
    needs_maps: ClassVar[bool] = True
    fewest_classes: ClassVar[int] = 1

    def bind(self, setup: Setup) -> None:
        self.class_map = self.shared_classes(setup)
        found = [self.match(setup, ours, theirs) for ours, theirs in self.named_layers()]
        self.pairs = [pair for pairs, _ in found for pair in pairs]
        self.student_layers = [pair.student for pair in self.pairs]
        self.teacher_layers = [pair.teacher for pair in self.pairs]
        self.pair_weights = self._spread_weights([len(pairs) for pairs, _ in found])
        for pair in self.pairs:
            self._check(pair)
        self.adapters = nn.ModuleList(
            Adapter(pair) if self._needs_adapter(pair) else nn.Identity() for pair in self.pairs
        )
        for pair, weight, adapter in zip(self.pairs, self.pair_weights, self.adapters, strict=True):
            details = [f"weight {weight:g}"] * (weight != 1) + ["adapter"] * isinstance(adapter, Adapter)
            self.notes.append(", ".join([str(pair), *details]))
        self.notes += [f"fallback: {text}" for _, fallbacks in found for text in fallbacks]

    def forward(self, context: Context) -> Tensor:
        values = [
            weight * self.compare(*self.tensors(index, context), context, index)
            for index, weight in enumerate(self.pair_weights)
        ]
        return torch.stack(values).sum()

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        """The loss of pair number `index`, whose student has been through its adapter."""
        raise NotImplementedError

    def match(self, setup: Setup, student: str, teacher: str) -> Pairs:
        return pair_layers(setup.student, setup.teacher, student, teacher)

    def shared_classes(self, setup: Setup) -> ClassMap | None:
        return setup.class_map

    def default_weights(self) -> list[float] | None:
        return None

    def channels(self, pair: Pair) -> int:
        """How many both sides have when they are compared."""
        return len(self.class_map[0]) if self.class_map and self.holds_logits(pair) else pair.teacher.shape[0]

    def holds_logits(self, pair: Pair) -> bool:
        return pair.student.name == pair.teacher.name == "logits"

    def tensors(self, index: int, context: Context) -> tuple[Tensor, Tensor]:
        """Both sides of a pair: features after the adapter, or logits of the shared classes."""
        pair = self.pairs[index]
        student, teacher = context.student[pair.student.name], context.teacher[pair.teacher.name]
        if self.class_map and self.holds_logits(pair):
            temperature = self.temperature_at(context)
            student = losses.map_classes(student, self.class_map[0], temperature=temperature)
            teacher = losses.map_classes(teacher, self.class_map[1], temperature=temperature)
        return self.adapters[index](student), teacher

    def temperature_at(self, context: Context) -> float:
        return value_at(getattr(self, "temperature", 1.0), context.progress)

    def named_layers(self) -> list[tuple[str, str]]:
        if self.layers and (self.student or self.teacher):
            raise UserError("Give either `layers`, or `student` and `teacher`, not both.")
        shared = self.layers or self.student or self.teacher or list(self.default_layers)
        ours, theirs = (
            [names] if isinstance(names, str) else names
            for names in (self.student or shared, self.teacher or shared)
        )
        if len(ours) != len(theirs):
            raise UserError(
                f"`student` names {len(ours)} layers and `teacher` {len(theirs)}. Give as many of each."
            )
        return list(zip(ours, theirs, strict=True))

    def _spread_weights(self, pairs_per_name: list[int]) -> list[float]:
        weights = self.weights or self.default_weights() or [1.0] * len(pairs_per_name)
        if len(weights) == len(pairs_per_name):
            return [
                weight for weight, count in zip(weights, pairs_per_name, strict=True) for _ in range(count)
            ]
        if len(weights) != len(self.pairs):
            raise UserError(
                f"It has {len(weights)} `weights` for {len(self.pairs)} pairs of layers "
                f"({', '.join(pair.student.name for pair in self.pairs)}). Give one for each."
            )
        return weights

    def _needs_adapter(self, pair: Pair) -> bool:
        wanted = self.adapts == "always" or (self.adapts == "widths" and widths_differ(pair))
        return wanted and not self.holds_logits(pair)

    def _check(self, pair: Pair) -> None:
        if len(pair.student.shape) != len(pair.teacher.shape):
            raise UserError(f"It cannot compare {pair.student} with {pair.teacher}. Name layers of one kind.")
        if self.needs_maps and not pair.student.is_map:
            raise UserError(
                f"It works on C×H×W maps, and {pair.student} is not one. Choose another layer, such as "
                "'last', or another loss."
            )
        if self.holds_logits(pair):
            _check_classes(pair, self.class_map, self.fewest_classes)


class FeatureTerm(PairedTerm):
    """A term whose layers come first among its arguments: `Hint("layer3", "stages.2")`, `Hint("middle")`."""

    student: Names = field(default=None, kw_only=False)
    teacher: Names = field(default=None, kw_only=False)


def _check_classes(pair: Pair, class_map: ClassMap | None, fewest: int) -> None:
    ours, theirs = pair.student.shape[0], pair.teacher.shape[0]
    if class_map is None and ours != theirs:
        raise UserError(
            f"The student has {ours} classes and the teacher {theirs}. Fine-tune the teacher on these "
            "classes, or give a `class_map` of those that they share."
        )
    for side, sets, classes in zip(("student", "teacher"), class_map or (), (ours, theirs), strict=False):
        if (highest := max(map(max, sets))) >= classes:
            raise UserError(f"`class_map` names class {highest}, but the {side} has only {classes} classes.")
    if (len(class_map[0]) < 2) if class_map else (ours < fewest):
        raise UserError("It needs the logits of at least two classes. Use feature terms, such as `hint`.")
