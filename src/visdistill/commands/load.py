"""Loading a model folder for use in Python."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from visdistill.commands.steps.loading import inference_settings, open_without_data
from visdistill.data.views.geometry import resize_image
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.models.card import ModelCard
from visdistill.models.folder import load_model
from visdistill.models.model import Model
from visdistill.models.resizing import resize
from visdistill.structures import Detections
from visdistill.tasks import TASKS
from visdistill.training.hardware import choose_device, place


def load(
    model: str | Path, *, device: str = "cpu", trust: Sequence[str] = (), module: nn.Module | None = None
) -> Model | OnnxModel:
    """A model in eval mode that takes raw pixels N×C×H×W, and gives logits or `Detections` in those pixels.

    It resizes an image as `predict` does. Its `card` names the classes and bands. `module` is your own
    network, if the folder came from one.
    """
    opened = (
        open_without_data(model, inference_settings({"device": device}), trust)
        if module is None
        else place(load_model(model, module=module), choose_device(device))
    )
    if isinstance(opened, OnnxModel):
        opened.__class__ = _ResizingOnnxModel
    else:
        vars(opened)["forward"] = partial(_forward, opened)
    return opened


class _ResizingOnnxModel(OnnxModel):
    def __call__(self, images: Tensor) -> Any:
        return _at_working_size(super().__call__, self.card, images)


def _forward(model: Model, images: Tensor | Image.Image) -> Any:
    return _at_working_size(partial(type(model).forward, model), model.card, model.as_batch(images))


def _at_working_size(run: Callable[[Tensor], Any], card: ModelCard, images: Tensor) -> Any:
    """A graph's own resizing skips pixels, and a segmenter would see objects larger than it ever learned."""
    if images.ndim != 4:
        return run(images)
    height, width = images.shape[2:]
    size = TASKS[card.task].inference_size((height, width), card)
    if size == (height, width):
        return run(images)
    # Only a CPU resizes bytes, and nothing resizes other whole numbers.
    pixels = images if images.is_cpu and images.dtype == torch.uint8 else images.float()
    output = run(torch.stack([resize_image(image, size) for image in pixels]))
    if isinstance(output, Detections):
        stretch = output.boxes.new_tensor([width / size[1], height / size[0]] * 2)
        return output._replace(boxes=output.boxes * stretch)
    return resize(output, (height, width)) if output.ndim == 4 else output
