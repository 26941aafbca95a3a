"""Views of a model's layers, for people."""

from torch import Tensor, nn

from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.pairing import Pairs, pair_attention, pair_layers
from visdistill.distillation.layers.roles import ROLES
from visdistill.distillation.layers.trace import Trace
from visdistill.errors import UserError


def list_layers(model: nn.Module, example: Tensor) -> list[Layer]:
    """Every map or vector that a term can tap, in the order of the forward pass, then the model's signals."""
    trace = Trace(model, example)
    return [
        layer for layer in (trace.layers | trace.signals).values() if layer.is_map or len(layer.shape) == 1
    ]


def propose_pairs(student: nn.Module, teacher: nn.Module, example: Tensor) -> dict[str, Pairs]:
    """Each role's pairs. A role that cannot be filled has none, and the reason as its fallback."""
    traces = Trace(student, example, "student"), Trace(teacher, example, "teacher")
    proposed = {}
    for role in ROLES:
        try:
            proposed[role] = (pair_attention if role == "attention" else pair_layers)(*traces, role, role)
        except UserError as error:
            proposed[role] = Pairs([], [str(error)])
    return proposed
