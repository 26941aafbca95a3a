"""Distillation by groups of classes, for heads with hundreds of them."""

from typing import Any

import torch
from torch import Tensor

from visdistill import losses
from visdistill.distillation.schedules import Weight, value_at
from visdistill.distillation.settings import Count
from visdistill.distillation.terms.base import Context, Setup
from visdistill.distillation.terms.logits import LabelledTerm
from visdistill.distillation.terms.masking import blanked
from visdistill.errors import UserError
from visdistill.ranks import mean_over_ranks

_SURVEY_SHARE = 0.1
_SURVEY_STEPS_IF_LENGTH_UNKNOWN = 100


class GroupedKD(LabelledTerm):
    """KL between groups of classes, plus `beta` times the KL within them.

    Without `groups` it is plain KD for the first `survey_steps`, while it notes which classes the teacher
    confuses; it then forms at most `clusters` groups of those.
    """

    name: str = "grouped_kd"
    beta: Weight = 2.0
    groups: list[int] | list[list[int]] | None = None
    """The group of each class, or the classes of each group."""
    clusters: Count = 8
    survey_steps: Count | None = None
    """By default a tenth of training."""

    def bind(self, setup: Setup) -> None:
        super().bind(setup)
        classes = self.channels(self.pairs[0])
        self.group_of_class = None if self.groups is None else _group_of_each(self.groups, classes)
        usual = (
            round(_SURVEY_SHARE * setup.total_steps) if setup.total_steps else _SURVEY_STEPS_IF_LENGTH_UNKNOWN
        )
        self._steps_left = self.survey_steps or max(1, usual)
        self._sums = torch.zeros(classes, classes) if self.groups is None else None
        if self.groups is None:
            self.notes.append(f"plain kd for {self._steps_left} steps, then groups found from the teacher")

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        student, teacher = blanked(student, context), blanked(teacher, context)
        temperature = self.temperature_at(context)
        if self.group_of_class is None:
            return losses.kd(student, teacher, temperature)
        beta = value_at(self.beta, context.progress)
        return losses.grouped_kd(student, teacher, self.group_of_class, temperature, beta)

    @torch.no_grad()
    def observe(self, context: Context) -> None:
        if self._sums is not None:
            _, teacher = self.tensors(0, context)
            labels = self.labels(context, teacher)
            labels = labels.where(labels >= 0, teacher.argmax(dim=1)).flatten()
            probabilities = blanked((teacher.float() / self.temperature_at(context)).softmax(dim=1), context)
            rows = probabilities.movedim(1, -1).flatten(0, -2)
            self._sums = self._sums.to(rows.device).index_add(0, labels, rows)

    def advance(self) -> None:
        if self._sums is not None:
            self._steps_left -= 1
            mean_over_ranks(self._sums)  # At every step, since a checkpoint holds those of one process.
            if self._steps_left == 0:
                sums, self._sums = self._sums, None
                means = sums / sums.sum(dim=1, keepdim=True).clamp(min=1e-12)
                self.group_of_class = losses.find_groups(means, clusters=self.clusters)

    def get_extra_state(self) -> dict[str, Any]:
        return {"groups": self.group_of_class, "steps_left": self._steps_left, "sums": self._sums}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.group_of_class, self._steps_left, self._sums = (
            state["groups"],
            state["steps_left"],
            state["sums"],
        )


def _group_of_each(groups: list[Any], classes: int) -> list[int]:
    if groups and isinstance(groups[0], list):
        owners = sorted((member, number) for number, members in enumerate(groups) for member in members)
        groups = (
            [number for _, number in owners]
            if [member for member, _ in owners] == list(range(classes))
            else []
        )
    if len(groups) != classes:
        raise UserError(f"`groups` must put each of the {classes} classes in exactly one group.")
    return groups
