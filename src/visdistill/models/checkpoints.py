"""Reading weights from files, and fitting them to a network without ever leaving a part random unsaid."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from visdistill.errors import UserError

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
_COUNTER = "num_batches_tracked"


def read_checkpoint(path: Path) -> State:
    """The tensors of a safetensors or `torch.save` file. No code in the file is run."""
    if not path.is_file():
        raise UserError(
            f"{path}: no such checkpoint file. Check the path, or give `none` for random weights."
        )
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(
                [argparse.Namespace]
            ):  # training scripts save their arguments
                content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is no plain checkpoint: it is damaged, or holds Python objects whose loading could run "
            "code. If you trust it, load it yourself and write `torch.save(model.state_dict(), FILE)`."
        ) from error
    except (SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise UserError(f"{path} is damaged or is no checkpoint ({error}). Copy it again.") from error
    while isinstance(content, Mapping) and (
        inner := [k for k in _CONTAINERS if isinstance(content.get(k), Mapping)]
    ):
        content = content[inner[0]]
    entries = content.items() if isinstance(content, Mapping) else ()
    if not (state := {str(key): value for key, value in entries if isinstance(value, Tensor)}):
        raise UserError(f"{path} holds no weights, neither at its top nor under {', '.join(_CONTAINERS)}.")
    return _unwrapped(state)


def _unwrapped(state: State) -> State:
    """Without the prefixes that DDP, `torch.compile` and training frameworks put before every key."""
    for prefix in _PREFIXES:
        if all(key.startswith(prefix) for key in state):
            return _unwrapped({key.removeprefix(prefix): value for key, value in state.items()})
    return state


def load_weights(net: nn.Module, state: State, source: object, other_classes: bool = False) -> list[str]:
    """Copies `state` into `net`, all of it into all of it.

    With `other_classes`, layers that differ only in their number of outputs keep their fresh weights, and
    their paths are returned. Those are last layers: any other would change the input of the next.
    """
    own = net.state_dict()
    # The network itself may keep everything under one of the prefixes, as `self.model`.
    paths = dict(zip(_unwrapped(own), own, strict=True))
    state = {paths.get(key, key): value for key, value in state.items()}
    reshaped = [key for key in own if key in state and own[key].shape != state[key].shape]
    layers = dict(net.named_modules())
    fresh = [
        key
        for key in reshaped
        if other_classes
        and isinstance(layers.get(key.rpartition(".")[0]), nn.Conv2d | nn.Linear)
        and own[key].shape[1:] == state[key].shape[1:]
    ]
    problems = {
        "Not in the file": [key for key in own if key not in state and not key.endswith(_COUNTER)],
        "Not in the model": [key for key in state if key not in own and not key.endswith(_COUNTER)],
        "Of another shape": [
            f"{key} ({list(state[key].shape)}, not {list(own[key].shape)})"
            for key in reshaped
            if key not in fresh
        ],
    }
    if found := [f"{kind}: {_some(keys)}." for kind, keys in problems.items() if keys]:
        remedy = "Name the architecture, with the bands, that these weights were trained with."
        raise UserError("\n".join([f"{source} does not fit the model.", *found, remedy]))
    net.load_state_dict({key: own[key] if key in fresh else state.get(key, own[key]) for key in own})
    return list(dict.fromkeys(key.rpartition(".")[0] for key in fresh))


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")


def from_inplace_abn(net: nn.Module, state: State) -> State:
    """InPlace-ABN scales by |γ| + ε. Its layers are the batch norms that count no batches."""
    converted = dict(state)
    for path, layer in net.named_modules():
        if isinstance(layer, _BatchNorm) and f"{path}.weight" in state and f"{path}.{_COUNTER}" not in state:
            converted[f"{path}.weight"] = state[f"{path}.weight"].abs() + layer.eps
    return converted


def copy_in_order(source: nn.Module, target: nn.Module) -> bool:
    """Fills the start of `target` from the same network under other names. False if they differ."""
    theirs, ours = (
        [value for key, value in net.state_dict().items() if not key.endswith(_COUNTER)]
        for net in (source, target)
    )
    if [value.shape for value in theirs] != [value.shape for value in ours[: len(theirs)]]:
        return False
    for value, place in zip(theirs, ours, strict=False):
        place.copy_(value)
    # torchvision's MobileNets have a larger epsilon than timm's, for which the scales can make up.
    norms = ([layer for layer in net.modules() if isinstance(layer, _BatchNorm)] for net in (source, target))
    for original, norm in zip(*norms, strict=False):
        norm.weight.data *= ((norm.running_var + norm.eps) / (norm.running_var + original.eps)).sqrt()
    return True
