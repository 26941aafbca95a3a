"""Each distillation method as a term of the loss: its settings, its layers and its learned parts."""

from visdistill.distillation.terms.table import TERMS, build_term

__all__ = ["TERMS", "build_term"]
