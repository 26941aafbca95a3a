"""A student, its teacher and the terms between them, as one module that gives a loss."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from visdistill.distillation.balancing import Balancer, LossAware, loss_aware_settings
from visdistill.distillation.binding import bind_terms
from visdistill.distillation.layers.taps import Taps
from visdistill.distillation.schedules import Schedule, Weight, levels, value_at
from visdistill.distillation.settings import Count, checked
from visdistill.distillation.shares import Shares
from visdistill.distillation.supervision import Criterion, cross_entropy, normalised_labels
from visdistill.distillation.teacher import FrozenTeacher
from visdistill.distillation.terms.base import ClassMap, Context, Term
from visdistill.errors import UserError
from visdistill.structures import Signals, Targets


class Step(NamedTuple):
    output: Any
    """What the student returned; a wrapper's signals."""
    loss: Tensor
    """The weighted sum, ready for `backward`."""
    terms: dict[str, Tensor]
    """Each term's unweighted value, detached, and the supervised loss as `task` if there were labels."""


class Distiller(nn.Module):
    """`parameters()` are the student's and the adapters'. With no terms, this is supervised training.

    `example` is a batch of images, run once through both models to find layers and size adapters.
    `criterion(signals, labels)` is the supervised loss; cross-entropy by default. `total_steps` is how often
    `advance` will be called; schedules need it. `watch_gradients` measures `gradient_shares` even if no term
    has a `share`.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module | None,
        terms: Iterable[Term],
        example: Tensor,
        *,
        criterion: Criterion | None = None,
        task_weight: float | Schedule | Mapping[str, Any] | str = 1.0,
        class_map: ClassMap | None = None,
        total_steps: int | None = None,
        loss_aware: LossAware | Mapping[str, Any] | bool | None = None,
        watch_gradients: bool = False,
        ignore_index: int = 255,
    ) -> None:
        super().__init__()
        self.student, self.criterion, self.ignore_index = student, criterion, ignore_index
        self.task_weight: float | Schedule = checked(task_weight, Weight, "`task_weight`")
        self.total_steps: int | None = checked(total_steps, Count | None, "`total_steps`")
        self.class_map, self.steps_done = class_map, 0
        if isinstance(self.task_weight, Schedule):
            self.task_weight.require_length(self.total_steps, "`task_weight`")

        terms = list(terms)
        self.named_terms = bind_terms(terms, student, teacher, example, class_map, self.total_steps)
        self.terms = nn.ModuleList(self.named_terms.values())
        self._taps = Taps(
            student, (layer for term in self.named_terms.values() for layer in term.student_layers), "student"
        )
        layers = [layer for term in self.named_terms.values() for layer in term.teacher_layers]
        self.teacher = FrozenTeacher(teacher, layers) if teacher is not None and layers else None
        settings = loss_aware_settings(loss_aware, [*self.named_terms, *(term.name for term in terms)])
        self._balancer = Balancer(settings, list(self.named_terms)) if settings and self.named_terms else None
        wanted = {name: term.share for name, term in self.named_terms.items() if term.share}
        watched = wanted or (watch_gradients and self.named_terms)
        self.shares = Shares(wanted, self.total_steps) if watched else None

    def forward(
        self,
        images: Tensor,
        labels: Targets | None = None,
        *,
        teacher_images: Tensor | None = None,
        teacher_signals: Signals | None = None,
        valid: Tensor | None = None,
    ) -> Step:
        """One pass over B×C×H×W images.

        `labels` are B class indices, B×K probabilities, B×H×W masks or one `Boxes` an image. The teacher sees
        `teacher_images` if given, and does not run if `teacher_signals` are. Terms teach where the B×H×W
        `valid` is true or, without it, on the pixels that a mask does not ignore.
        """
        output, context = self.prepare(
            images, labels, teacher_images=teacher_images, teacher_signals=teacher_signals, valid=valid
        )
        values = self.measure(context, labels)
        if not values:
            raise UserError("There is nothing to learn from: give labels, or a teacher and terms.")
        learning = self.training and torch.is_grad_enabled()
        if learning and self.shares and self.shares.due(self.steps_done):
            self.shares.measure(self.steps_done, values, self.student.parameters())
        weights = self.weights
        loss = torch.stack([weights[name] * value for name, value in values.items()]).sum()
        detached = {name: value.detach() for name, value in values.items()}
        if learning:
            for term in self.named_terms.values():
                term.observe(context)
            if self._balancer:
                self._balancer.record(detached, like=loss)
        return Step(output, loss, detached)

    def prepare(
        self,
        images: Tensor,
        labels: Targets | None = None,
        *,
        teacher_images: Tensor | None = None,
        teacher_signals: Signals | None = None,
        valid: Tensor | None = None,
    ) -> tuple[Any, Context]:
        """Runs the models: the student's output, and what the terms will see."""
        # The teacher goes first, so that its activations are freed before the student's pile up.
        if teacher_signals is None:
            teacher_signals = self.teach(images if teacher_images is None else teacher_images)
        elif missing := [name for name in self.needed if name not in teacher_signals]:
            raise UserError(f"`teacher_signals` lack {missing}. Make them with this distiller's `teach`.")
        taught = {name: teacher_signals[name].detach().to(images.device) for name in self.needed}
        output, signals = self._taps.read_all(images)
        labels, labelled = normalised_labels(labels, self.ignore_index)
        mask = labelled if valid is None else valid
        return output, Context(
            signals, taught, self.student, images, labels, mask, self.class_map, self.progress
        )

    def measure(self, context: Context, labels: Targets | None) -> dict[str, Tensor]:
        """The unweighted value of the task and of each term, with gradients."""
        values = {}
        if labels is not None and self.criterion is not None:
            values["task"] = self.criterion(context.student, labels)
        elif context.labels is not None:
            values["task"] = cross_entropy(context.student, context.labels)
        return values | {name: term(context) for name, term in self.named_terms.items()}

    def advance(self) -> None:
        """Call after each optimiser step: moves schedules and loss-aware weights, and trains a critic."""
        self.steps_done += 1
        for term in self.named_terms.values():
            term.advance()
        if self._balancer:
            self._balancer.advance(self.steps_done)

    def teach(self, images: Tensor) -> Signals:
        """Just the teacher's signals that the terms need."""
        return self.teacher(images) if self.teacher else {}

    @property
    def progress(self) -> float:
        return min(1.0, self.steps_done / self.total_steps) if self.total_steps else 0.0

    @property
    def weights(self) -> dict[str, float]:
        """The weights now in force."""
        weights = {name: term.weight_at(self.progress) for name, term in self.named_terms.items()}
        weights["task"] = value_at(self.task_weight, self.progress)
        multipliers = self._balancer.multipliers if self._balancer else {}
        weights = {name: weight * multipliers.get(name, 1.0) for name, weight in weights.items()}
        peaks = {name: max(levels(term.weight)) for name, term in self.named_terms.items()}
        return self.shares.balanced(weights, peaks) if self.shares else weights

    @property
    def gradient_shares(self) -> dict[str, float]:
        """Each term's and the task's share of the student's gradient, as last measured."""
        return self.shares.under(self.weights) if self.shares else {}

    @property
    def needed(self) -> list[str]:
        return sorted(layer.name for layer in self.teacher.layers) if self.teacher else []

    @property
    def needs_features(self) -> bool:
        """Whether any term reads more of the teacher than its logits."""
        return any(name != "logits" for name in self.needed)

    @property
    def warpable(self) -> bool:
        """Whether every needed signal is a map that can be cropped and flipped along with its image."""
        return all(
            term.warps and layer.is_map for term in self.named_terms.values() for layer in term.teacher_layers
        )

    def describe(self) -> list[str]:
        lines = [f"task: weight {self.task_weight}"]
        for name, term in self.named_terms.items():
            strength = f"{term.share:.0%} of the gradient" if term.share else f"weight {term.weight}"
            lines += [f"{name}: {strength}", *(f"  {note}" for note in term.notes)]
        return lines

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "balancer": self._balancer and self._balancer.state_dict(),
            "shares": self.shares and self.shares.state_dict(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        if self._balancer:
            self._balancer.load_state_dict(state["balancer"])
        if self.shares:
            self.shares.load_state_dict(state["shares"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.teacher and recurse:
            self.teacher.convert(fn)
        return super()._apply(fn, recurse)
