"""Saving and restoring a training run between two steps."""

import pickle
from pathlib import Path
from typing import Any

import torch

from visdistill.errors import UserError
from visdistill.files import atomic

FILE_NAME = "checkpoint.pt"
FORMAT = 1


def save_checkpoint(
    folder: Path, parts: dict[str, Any], position: dict[str, Any], device: torch.device
) -> None:
    """`parts` have a `state_dict`; `position` holds plain values."""
    state = {
        "format": FORMAT,
        "parts": {name: part.state_dict() for name, part in parts.items()},
        "position": position,
        "random": [module.get_rng_state(*where) for module, where in _generators(device)],
    }
    with atomic(folder / FILE_NAME) as partial:
        torch.save(state, partial)


def restore_checkpoint(folder: Path, parts: dict[str, Any], device: torch.device) -> dict[str, Any] | None:
    """Loads the parts and the random state, and returns the position; `None` if there is no checkpoint."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged. Delete it to train this model from the start.") from error
    if state["format"] > FORMAT:
        raise UserError(
            f"{path} has format {state['format']}, but this version reads {FORMAT}. Upgrade visdistill."
        )
    for name, part in parts.items():
        if saved := state["parts"][name]:  # A loss scaler has no state unless it was in use.
            part.load_state_dict(saved)
    # A run may move between a CPU and a GPU; the generator that is new to it keeps its seed.
    for (module, where), random in zip(_generators(device), state["random"], strict=False):
        module.set_rng_state(random, *where)
    return state["position"]


def _generators(device: torch.device) -> list[tuple[Any, tuple[torch.device, ...]]]:
    return [(torch, ())] + ([] if device.type == "cpu" else [(torch.get_device_module(device), (device,))])
