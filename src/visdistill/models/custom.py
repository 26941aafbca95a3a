"""The user's own networks: an `nn.Module`, or `py:module:function`."""

import copy
import inspect

import torch
from torch import Tensor, nn

from visdistill.console import say
from visdistill.errors import UserError
from visdistill.models.bands import IMAGENET_MEAN, IMAGENET_STD, RGB, pick_bands, with_normalisation
from visdistill.models.card import ModelCard
from visdistill.models.classes import imagenet_classes
from visdistill.models.model import Model
from visdistill.models.outputs import replace_class_layers
from visdistill.models.request import Request
from visdistill.user_code import import_function

PASSED = "module:"
"""Starts the architecture of a network that came as an object, and that no name can build again."""

_MULTIPLES = (1, 2, 4, 8, 14, 16, 32, 64, 128)
_LOGIT_AXES = {"classification": 2, "segmentation": 4}


def is_own_code(spec: object) -> bool:
    return isinstance(spec, nn.Module) or str(spec).startswith("py:")


def looks_trained(net: nn.Module) -> bool:
    """Batch norm remembers having seen data. A network on layer norm is rarely trained from nothing."""
    means = [
        layer.running_mean for layer in net.modules() if getattr(layer, "running_mean", None) is not None
    ]
    if means:
        return any(mean.any() for mean in means)  # type: ignore[operator]
    return any(isinstance(layer, nn.LayerNorm) for layer in net.modules())


def call_function(spec: str, card: ModelCard) -> nn.Module:
    """Imports and calls `py:module:function`, which runs the user's code."""
    function = import_function(spec)
    signature = inspect.signature(function)
    offered = {"num_classes": len(card.classes), "in_channels": len(card.bands)}
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"{spec}: {error}. Only num_classes and in_channels are passed.") from error
    if not isinstance(net := function(**arguments), nn.Module):
        raise UserError(f"{spec} returned {type(net).__name__}. It must return a torch.nn.Module.")
    return net


def copied(net: nn.Module) -> nn.Module:
    """A copy to train, on the CPU and without the wrappers of DDP and `torch.compile`."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return copied(net.module)
    if isinstance(compiled := getattr(net, "_orig_mod", None), nn.Module):
        return copied(compiled)
    return copy.deepcopy(net).to("cpu", torch.float32)


def wrap(net: nn.Module, architecture: str, request: Request) -> Model:
    """Finds out, by running the network, what input it takes and whether its output fits the task."""
    layers = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    if not request.keep_head and layers and len(layers[-1].weight) == 1000 != len(request.card.classes):
        replace_class_layers(net, 1000, len(request.card.classes))  # An ImageNet model, to be fine-tuned.
    if request.card.architecture:
        return Model(net, request.card)
    config = getattr(net, "pretrained_cfg", {})  # timm's
    card = _with_own_bands(request.describe(architecture, {}), net)
    model = Model(
        net, with_normalisation(card, config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD))
    )
    logits = _settle_options(model.eval())
    classes = len(card.classes)
    if logits.ndim != _LOGIT_AXES[card.task]:
        raise UserError(
            f"{architecture} returns the shape {tuple(logits.shape)}, which is no {card.task}: a classifier "
            "returns B×K logits and a segmenter B×K×h×w."
        )
    if logits.shape[1:] == (1000,) and classes != 1000 and request.keep_head:
        say(f"{architecture} has 1000 outputs, which are taken to be ImageNet's classes.")
        model.card = model.card.model_copy(
            update={"classes": imagenet_classes(), "class_ids": list(range(1000))}
        )
    elif logits.shape[1] != classes:
        raise UserError(
            f"{architecture} gives {logits.shape[1]} classes, but the data has {classes}. Build it with "
            "that many outputs; a `py:` function is told the number if it takes `num_classes`."
        )
    return model.train()


def _with_own_bands(card: ModelCard, net: nn.Module) -> ModelCard:
    """A three-channel network reads the colours of data that has more bands, or fewer."""
    first = next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.in_channels != 3 or len(card.bands) == 3:
        return card
    picked = pick_bands(RGB, card.bands)
    statistics = {
        "mean": [card.mean[index] for index in picked],
        "std": [card.std[index] for index in picked],
    }
    return card.model_copy(update={"bands": RGB, **statistics})


def _settle_options(model: Model) -> Tensor:
    """Takes the least demanding options under which the network runs, and returns its logits."""
    card, failure = model.card, None
    for multiple in _MULTIPLES if card.task == "segmentation" else (1,):
        # An odd number of steps, so that a network that needs a larger multiple fails.
        steps = 64 // multiple | 1
        images = torch.zeros(2, len(card.bands), steps * multiple, (steps + 2) * multiple)
        for channels_last in (True, False):
            model.card = card.model_copy(
                update={"options": {"size_multiple": multiple, "channels_last": channels_last}}
            )
            try:
                with torch.no_grad():
                    return model.signals(images)["logits"]
            except UserError:
                raise
            except (RuntimeError, ValueError, AssertionError) as error:
                failure = error
    height, width = card.input_size
    raise UserError(
        f"{card.architecture} fails on images of {len(card.bands)} bands: {failure}\nA classifier must take "
        f"the size {height}x{width} (see --size), and a segmenter any multiple of 128."
    ) from failure
