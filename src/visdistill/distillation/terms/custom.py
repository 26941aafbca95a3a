"""A user's own function as a term."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

from torch import Tensor

from visdistill.distillation.terms.base import Context, Term
from visdistill.distillation.terms.paired import FeatureTerm
from visdistill.errors import UserError
from visdistill.losses import full_precision
from visdistill.losses.alignment import match_size


class _FunctionFirst(Term):
    """Puts `function` ahead of the layers among the positional arguments."""

    function: Callable[..., Tensor] = field(kw_only=False)


class Custom(FeatureTerm, _FunctionFirst):
    """`function(student, teacher, **options)` gives a scalar for each pair of layers; by default the logits.

    It gets two tensors of one shape, in fp32: the student's has passed an adapter if the widths differ, and
    has been resized. If it is a module, its parameters train with the student.
    """

    name: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    default_layers = ("head",)
    needs_maps = False
    warps = False  # The function is given no mask, and would learn from a warped map's padding.

    def __post_init__(self) -> None:
        self.name = self.name or getattr(self.function, "__name__", "custom").strip("<>")
        super().__post_init__()

    def compare(self, student: Tensor, teacher: Tensor, context: Context, index: int) -> Tensor:
        value = full_precision(self._call)(student, teacher)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise UserError(f"The loss {self.name!r} returned {found}. Return one number as a tensor.")
        return value.reshape(())

    def _call(self, student: Tensor, teacher: Tensor) -> Tensor:
        return self.function(match_size(student, teacher), teacher, **self.options)
