"""Model folders: `model.safetensors` holds the plain network, `model.json` its card."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors.torch import save_file
from torch import nn

from visdistill.errors import UserError, refuse_newer
from visdistill.files import atomic, write_json
from visdistill.fingerprints import digest, tensor_digests
from visdistill.models.architectures import build
from visdistill.models.card import ModelCard
from visdistill.models.checkpoints import State, load_weights, read_checkpoint
from visdistill.models.custom import PASSED, is_own_code
from visdistill.models.hub import offline
from visdistill.models.model import Model
from visdistill.models.request import Request

WEIGHTS_FILE = "model.safetensors"
CARD_FILE = "model.json"

_FOLDERS_OFFERED = 5


def save_model(model: Model, folder: str | Path) -> None:
    folder = Path(folder)
    with atomic(folder / WEIGHTS_FILE) as partial:
        save_file(_plain_state(model), partial, metadata={"format": "pt"})
    # Last, as the card is what makes a folder a model.
    write_json(folder / CARD_FILE, model.card.model_dump(mode="json"))


def load_model(folder: str | Path, trust: Sequence[str] = (), module: nn.Module | None = None) -> Model:
    """The saved model, in eval mode on the CPU. Nothing is downloaded.

    A user's own network is built by a `module:function` named in `trust`, or copied from `module`.
    """
    folder = Path(folder)
    card = read_card(folder)
    spec = _trusted_spec(folder, card, trust) if module is None else module
    # Its random start is overwritten, and must not shift a seeded run.
    with torch.random.fork_rng(devices=[]):
        model = build(spec, Request(card)) if is_own_code(spec) else _rebuilt(card, folder)
    model.card = card
    load_weights(model.net, read_checkpoint(folder / WEIGHTS_FILE), folder / WEIGHTS_FILE)
    model.trained = True
    return model.eval()


def _rebuilt(card: ModelCard, folder: Path) -> Model:
    """The card may be a stranger's, and a transformers configuration can name others to be fetched."""
    try:
        with offline():
            return build(card.architecture, Request(card))
    except UserError:
        raise
    except Exception as error:  # Each library refuses odd settings in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{folder / CARD_FILE} describes no network that can be built without a download ({cause}). "
            "Restore the file as it was saved, or install the versions of the libraries that wrote it."
        ) from error


def _trusted_spec(folder: Path, card: ModelCard, trust: Sequence[str]) -> str:
    trusted = [f"py:{name.removeprefix('py:')}" for name in ([trust] if isinstance(trust, str) else trust)]
    if card.architecture.startswith(PASSED):
        if len(trusted) != 1:
            raise UserError(
                f"{folder} holds the weights of your own {card.architecture.removeprefix(PASSED)}. Name one "
                "function that builds it with --trust module:function, or in Python pass `module=`."
            )
        return trusted[0]
    if card.architecture.startswith("py:") and card.architecture not in trusted:
        function = card.architecture.removeprefix("py:")
        raise UserError(
            f"{folder} is built by the Python function {function}, and loading it runs that code. If you "
            f"trust it, add --trust {function}."
        )
    return card.architecture


def read_card(folder: Path) -> ModelCard:
    path = folder / CARD_FILE
    if not path.is_file():
        exists = folder.exists()
        cards = (folder if exists else folder.parent).glob(f"*/{CARD_FILE}")
        near = sorted(str(card.parent) for card in cards)[:_FOLDERS_OFFERED]
        remedy = (
            f"Did you mean {' or '.join(near)}?" if near else "Give a folder that `train` or `distill` wrote."
        )
        cause = f"it has no {CARD_FILE}" if exists else "it does not exist"
        raise UserError(f"{folder} is no model folder: {cause}. {remedy}")
    return parse_card(path.read_bytes(), path)


def parse_card(text: str | bytes, path: Path) -> ModelCard:
    """The card in a model folder, or in the metadata of an ONNX file."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from error
    refuse_newer(content, ModelCard.model_fields["format"].default, path)
    try:
        return ModelCard.model_validate(content)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise UserError(
            f"{path} is no valid model card ({faults}). Restore the file as it was saved."
        ) from error


def weights_fingerprint(model: Model) -> str:
    """Changes with any weight, statistic or entry of the card, and not with the device or memory layout."""
    return digest(json.dumps(model.card.model_dump(mode="json"), sort_keys=True), tensor_digests(model.net))


def _plain_state(model: Model) -> State:
    """Copies, as safetensors refuses tied weights and the channels-last layout."""
    return {
        name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in model.net.state_dict().items()
    }
