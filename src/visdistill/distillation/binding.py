"""Fits terms to a pair of models, leaving the models and the global random state as they were."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from visdistill.distillation.layers.trace import Trace
from visdistill.distillation.schedules import Schedule, levels
from visdistill.distillation.terms.base import ClassMap, Setup, Term, check_class_map
from visdistill.errors import UserError


def bind_terms(
    terms: list[Term],
    student: nn.Module,
    teacher: nn.Module | None,
    example: Tensor,
    class_map: ClassMap | None,
    total_steps: int | None,
) -> dict[str, Term]:
    """The terms that have any weight, ready to run, under names that differ: `hint`, `hint_2`."""
    for term in terms:
        if not isinstance(term, Term):
            raise UserError(
                f"{term!r} is not a term. Write `KD()`, or `Custom(function)` for a loss of your own."
            )
    terms = [term for term in terms if any(levels(term.weight))]
    if not terms:
        return {}
    if class_map is not None:
        check_class_map(class_map)
    if teacher is not None and not set(student.parameters()).isdisjoint(teacher.parameters()):
        raise UserError(
            "The student and the teacher share weights, so the teacher would change. Pass a copy."
        )

    teacher_trace = None if teacher is None else Trace(teacher, example, "teacher")
    setup = Setup(Trace(student, example, "student"), teacher_trace, example, class_map, total_steps)
    like = next(student.parameters(), example)
    bound: dict[str, Term] = {}
    with torch.random.fork_rng(devices=[]):
        for term in terms:
            if term.generator is not None:  # It already serves another distiller.
                term = deepcopy(term)
                term.student_layers, term.teacher_layers, term.notes = [], [], []
            names = (term.name, *(f"{term.name}_{number}" for number in range(2, len(terms) + 2)))
            name = next(name for name in names if name not in (*bound, "task"))
            _bind(term, name, setup)
            bound[name] = term.to(like.device, torch.float64 if like.dtype == torch.float64 else None)
    return bound


def _bind(term: Term, name: str, setup: Setup) -> None:
    term.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    try:
        for key, setting in vars(term).items():
            if isinstance(setting, Schedule):
                setting.require_length(setup.total_steps, f"`{key}`")
        term.bind(setup)
    except UserError as error:
        raise UserError(f"Term {name!r}: {error}") from None
