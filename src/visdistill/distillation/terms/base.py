"""What every term is given, and what it owes the distiller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self, TypeAlias, dataclass_transform

import torch
from pydantic import Field
from torch import Tensor, nn

from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.roles import find
from visdistill.distillation.layers.trace import Trace
from visdistill.distillation.schedules import Weight, value_at
from visdistill.distillation.settings import check_fields
from visdistill.errors import UserError
from visdistill.structures import Signals, Targets

ClassMap: TypeAlias = tuple[Sequence[Sequence[int]], Sequence[Sequence[int]]]
"""For each shared class, its indices in the student's logits, and its indices in the teacher's."""


def check_class_map(class_map: ClassMap) -> None:
    if len(class_map) != 2 or len(class_map[0]) != len(class_map[1]) or not class_map[0]:
        raise UserError(
            "`class_map` is (student sets, teacher sets), with one set of each for a shared class."
        )
    for side, sets in zip(("student", "teacher"), class_map, strict=True):
        indices = [index for members in sets for index in members]
        if not all(sets) or len(set(indices)) < len(indices) or min(indices) < 0:
            raise UserError(f"The {side}'s sets in `class_map` must each hold class indices, and share none.")


@dataclass(frozen=True)
class Setup:
    """What a term may know before training. A trace's `model` is the model, its `signals` have shapes."""

    student: Trace
    teacher_or_none: Trace | None
    example: Tensor
    class_map: ClassMap | None
    total_steps: int | None

    @property
    def teacher(self) -> Trace:
        if self.teacher_or_none is None:
            raise UserError("It needs a teacher, and none was given.")
        return self.teacher_or_none


@dataclass(frozen=True)
class Context:
    """One step, as a term sees it."""

    student: Signals
    """All the student's signals, and its tapped layers."""
    teacher: Signals
    """Those that the terms asked for, without gradient. From a cache they may be fp16."""
    model: nn.Module
    """The student."""
    images: Tensor
    """B×C×H×W, as the student got them."""
    labels: Targets | None
    """In a B×H×W mask, ignored pixels are `IGNORE`."""
    mask: Tensor | None
    """B×H×W bool: the pixels to teach on. None means all."""
    class_map: ClassMap | None
    progress: float
    """From 0 to 1."""


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
class _Settings(nn.Module):
    """Makes each subclass a dataclass, whose fields are checked: they are the keys of a recipe."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, kw_only=True, eq=False, repr=False)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A dataclass never calls its base's __init__, and a setting may itself be a module.
        instance = super().__new__(cls)
        nn.Module.__init__(instance)
        return instance


class Term(_Settings):
    """One term of the loss.

    A subclass lists its settings as annotated class attributes with defaults. In `bind` it asks for the
    layers that it needs and builds its learned parts; `forward` gives its unweighted value.
    """

    name: str = "term"
    weight: Weight = 1.0
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Scale the weight so that the term has this share of the student's gradient."""

    warps: ClassVar[bool] = True
    """False if a teacher map of the whole image, cropped and flipped, cannot stand for that of the view."""

    def __post_init__(self) -> None:
        check_fields(self, self.name)
        self.student_layers: list[Layer] = []
        self.teacher_layers: list[Layer] = []
        self.notes: list[str] = []
        """Lines for `Distiller.describe`."""
        self.generator: torch.Generator | None = None
        """The term's own random numbers, on the CPU, set before `bind` and saved in `state_dict`."""

    def bind(self, setup: Setup) -> None:
        """Runs once, before training."""

    def forward(self, context: Context) -> Tensor:
        raise NotImplementedError

    def observe(self, context: Context) -> None:
        """Runs after each training pass, for a term that has work of its own to do in `advance`."""

    def advance(self) -> None:
        """Runs after each optimiser step."""

    def weight_at(self, progress: float) -> float:
        return value_at(self.weight, progress)

    def need(self, trace: Trace, name: str) -> list[Layer]:
        """Asks `setup.student` or `setup.teacher` for a signal, a prefix of signals, a role or a module.

        What it finds will be in the context under each layer's `name`.
        """
        layers, fallback = find(trace, name)
        (self.student_layers if trace.side == "student" else self.teacher_layers).extend(layers)
        self.notes += [f"{trace.side}: {layer}" for layer in layers] + [f"fallback: {fallback}"] * bool(
            fallback
        )
        return layers

    def get_extra_state(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state()} if self.generator else {}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if self.generator:
            self.generator.set_state(state["generator"].cpu())
