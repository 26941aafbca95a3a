"""From a MODEL name, or a network, to a `Model` for a task."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

from visdistill.models import custom
from visdistill.models.classifiers import create_classifier
from visdistill.models.model import Model
from visdistill.models.request import Request
from visdistill.models.segmenters import create_segmenter
from visdistill.structures import TaskName


def _create_detector(spec: Any, request: Request) -> Model:
    detection = import_module("visdistill.models.detection")
    return detection.create_detector(spec, request.card, request.pretrained, request.keep_head)


def _wrap_detector(net: nn.Module, architecture: str, request: Request) -> Model:
    model = _create_detector(net, request)
    model.card = model.card.model_copy(update={"architecture": architecture})
    return model


# For each task: how to build a named model, and how to wrap the user's network.
_BUILDERS: dict[
    TaskName, tuple[Callable[[str, Request], Model], Callable[[nn.Module, str, Request], Model]]
] = {
    "classification": (create_classifier, custom.wrap),
    "segmentation": (create_segmenter, custom.wrap),
    "detection": (_create_detector, _wrap_detector),
}


def build(spec: str | nn.Module, request: Request) -> Model:
    """A `py:` spec runs the code that it names, so it must come from the user."""
    create, wrap = _BUILDERS[request.card.task]
    if isinstance(spec, nn.Module):
        model = wrap(custom.copied(spec), custom.PASSED + type(spec).__qualname__, request)
    elif spec.startswith("py:"):
        model = wrap(custom.call_function(spec, request.card), spec, request)
    else:
        model = create(spec, request)
    if model.channels_last:
        for layer in model.modules():  # only convolutions: other 4-d parameters may be viewed
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return model
