"""Showing where terms can tap a model."""

from collections.abc import Sequence
from typing import Any

import torch

from visdistill.commands.steps.building import ModelSpec, is_ready_made
from visdistill.commands.steps.loading import inference_settings, open_without_data
from visdistill.distillation.layers.survey import list_layers, propose_pairs
from visdistill.errors import UserError
from visdistill.models.model import Model


def layers(
    model: ModelSpec, teacher: ModelSpec | None = None, *, trust: Sequence[str] = (), **options: Any
) -> str:
    """A model's taps with their shapes. With a teacher, also the teacher's, and each role's pairs."""
    student = _open(model, options, trust)
    if teacher is None:
        return "\n".join(map(str, list_layers(student, _example(student))))
    other = _open(teacher, options | {"task": student.card.task}, trust)
    bands = list(dict.fromkeys(student.card.bands + other.card.bands))
    lines = []
    for side, opened in (("Student", student), ("Teacher", other)):
        opened.read_from(bands)
        lines += [
            f"{side}: {opened.card.architecture}",
            *(f"  {layer}" for layer in list_layers(opened, _example(student))),
        ]
    for role, pairs in propose_pairs(student, other, _example(student)).items():
        lines += [f"Role {role}", *(f"  {line}" for line in (*pairs.pairs, *pairs.fallbacks))]
    return "\n".join(lines)


def _open(spec: ModelSpec, options: dict[str, Any], trust: Sequence[str]) -> Model:
    # Shapes need no download.
    weights = {"weights": "none"} if is_ready_made(spec, None) and not str(spec).endswith(".onnx") else {}
    model = open_without_data(spec, inference_settings(options | weights), trust, trained=False)
    if not isinstance(model, Model):
        raise UserError(f"{spec} has no layers to tap. Give its model folder.")
    return model


def _example(model: Model) -> torch.Tensor:
    return torch.zeros(1, len(model.incoming_bands), *model.card.input_size, device=model.mean.device)
