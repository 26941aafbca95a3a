"""Loading a model folder for use in Python."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from visdistill.commands.steps.loading import inference_settings, open_without_data
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.models.folder import load_model
from visdistill.models.model import Model
from visdistill.training.hardware import choose_device, place


def load(
    model: str | Path, *, device: str = "cpu", trust: Sequence[str] = (), module: nn.Module | None = None
) -> Model | OnnxModel:
    """A model in eval mode that takes raw pixels N×C×H×W, and gives logits or `Detections`.

    Its `card` names the classes and bands. `module` is your own network, if the folder came from one.
    """
    if module is not None:
        return place(load_model(model, module=module), choose_device(device))
    return open_without_data(model, inference_settings({"device": device}), trust)
