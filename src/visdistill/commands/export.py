"""Exporting a model to ONNX."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from visdistill.commands.steps.building import ModelSpec
from visdistill.commands.steps.loading import inference_settings, open_with_data, open_without_data
from visdistill.commands.steps.opening import Data
from visdistill.console import say
from visdistill.data.catalog import Catalog
from visdistill.deploy.export import export_onnx
from visdistill.errors import UserError
from visdistill.models.model import Model
from visdistill.tasks import TASKS
from visdistill.training.evaluation import spread

_COMPARED_IMAGES = 3


def export(
    model: ModelSpec,
    data: Data | None = None,
    out: str | Path = ".",
    *,
    raw: bool = False,
    trust: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Writes `out/model.onnx`, once it has given PyTorch's answers on images of `data`, or else on noise.

    With `raw`, a detector's file stops before non-maximum suppression. `options` are the fields of `Opening`.
    """
    settings, catalog = inference_settings(options), None
    if data is None:
        opened = open_without_data(model, settings, trust)
    else:
        opened, catalog = open_with_data(model, data, settings, trust)
    if not isinstance(opened, Model):
        raise UserError(f"{model} is exported already. Give its model folder.")
    path = export_checked(opened, catalog, Path(out), raw)
    say(f"Wrote {path}, {path.stat().st_size / 2**20:.1f} MiB. Its outputs agree with PyTorch's.")
    return path


def export_checked(model: Model, data: Catalog | None, out: Path, raw: bool = False) -> Path:
    card = model.card
    if data is None:
        noise = torch.randn(1, len(card.bands), *card.input_size, generator=torch.Generator().manual_seed(0))
        examples = [noise * model.std.cpu() + model.mean.cpu()]
    else:
        examples = [
            TASKS[card.task].example(item, card)
            for item in spread(
                data.splits["val"] or data.splits["train"] or data.splits["test"], _COMPARED_IMAGES
            )
        ]
    say("Exporting to ONNX.")
    export_onnx(model, out / "model.onnx", examples, raw)
    return out / "model.onnx"
