"""Every form of MODEL, with every form of weights."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from visdistill.console import say
from visdistill.errors import UserError
from visdistill.models.architectures import build
from visdistill.models.bands import pick_bands, with_normalisation
from visdistill.models.card import ModelCard
from visdistill.models.checkpoints import (
    State,
    copy_in_order,
    from_inplace_abn,
    load_weights,
    read_checkpoint,
)
from visdistill.models.custom import PASSED
from visdistill.models.encoders import create_encoder
from visdistill.models.folder import CARD_FILE, WEIGHTS_FILE, load_model, read_card
from visdistill.models.model import Model
from visdistill.models.outputs import replace_class_layers
from visdistill.models.request import Request
from visdistill.models.tiny import TINY_ENCODERS


def create_model(
    spec: str | Path | nn.Module,
    card: ModelCard,
    *,
    weights: str | Path | None = None,
    eight_bit: bool = True,
    keep_head: bool = False,
    trust: Sequence[str] = (),
) -> Model:
    """A model for the data that the draft `card` describes, in training mode on the CPU.

    The draft has no architecture yet and holds the data's own mean and std. `weights` is `None` for pretrained
    ones, `none`, a checkpoint file, `abn:FILE` or `timm:ENCODER`. With `keep_head`, a model that has a trained
    head keeps it, and its card names that head's classes. A module that is passed in is copied.
    """
    weights = None if weights is None else str(weights)
    if isinstance(spec, Model):
        model = _reuse(copy.deepcopy(spec), card, weights, keep_head)
    elif not isinstance(spec, nn.Module) and _is_folder(spec):
        model = _reuse(load_model(spec, trust), card, weights, keep_head)
    else:
        model = _create(str(spec) if isinstance(spec, Path) else spec, card, weights, eight_bit, keep_head)
    return model.train()


def _is_folder(spec: str | Path) -> bool:
    path = Path(spec)
    if path.is_file():
        raise UserError(
            f"{path} is a file. To train or teach, name a model folder, or name the architecture and give a "
            "checkpoint as --weights (--teacher-weights, --student-weights)."
        )
    # An output folder that happens to be called `resnet50` does not hide the encoder while it holds no model.
    return (path / CARD_FILE).is_file() or path.is_absolute() or str(spec).startswith(".")


def _create(
    spec: str | nn.Module, draft: ModelCard, weights: str | None, eight_bit: bool, keep_head: bool
) -> Model:
    file = _checkpoint_file(weights)
    state = read_checkpoint(file) if file else {}
    model = build(spec, Request(draft, weights is None, keep_head and weights is None, state))
    if isinstance(spec, nn.Module) or spec.startswith("py:"):
        # Only the user knows what their network has learned. Asking to keep its head says that it has.
        model.trained, model.pretrained = keep_head, False
        if weights == "none":
            _randomise(model)
    elif weights == "none" or spec.rpartition("/")[2] in TINY_ENCODERS:
        model.pretrained = False
    if weights and weights.startswith("timm:"):
        _fill_backbone(model, weights)
    if not eight_bit:
        picked = pick_bands(model.card.bands, draft.bands)
        statistics = {"mean": [draft.mean[i] for i in picked], "std": [draft.std[i] for i in picked]}
        model.card = model.card.model_copy(update=statistics)
    if file:
        _load_checkpoint(model, state, file, str(weights))
    return model


def _reuse(model: Model, draft: ModelCard, weights: str | None, keep_head: bool) -> Model:
    """A saved model keeps its bands and normalisation, which are part of what it has learned."""
    saved = model.card
    if saved.task != draft.task:
        raise UserError(
            f"The model ({saved.architecture}) is for {saved.task}, but the data is for {draft.task}. Choose "
            "another model."
        )
    if not keep_head:
        taken = {"classes", "class_ids", "max_side"}
        if not (saved.options.get("fixed_size") or saved.architecture.startswith(("py:", PASSED))):
            taken.add("input_size")
        card = saved.model_copy(update=draft.model_dump(include=taken))
        if draft.classes != saved.classes:
            model = _with_new_head(model, card)
        model.card = card
    if weights == "none":
        _randomise(model)
    elif file := _checkpoint_file(weights):
        _load_checkpoint(model, read_checkpoint(file), file, str(weights))
    elif weights:
        _fill_backbone(model, weights)
    return model


def _with_new_head(model: Model, card: ModelCard) -> Model:
    old, new = len(model.card.classes), len(card.classes)
    if card.architecture.startswith(PASSED) and old != new:
        raise UserError(
            f"{card.architecture} gives {old} classes, but the data has {new}. Pass a network that fits."
        )
    say(f"{card.architecture} learned other classes, so its last layer is new.")
    if old == new:
        replace_class_layers(model.net, old, new)
        model.trained = False
        return model
    fresh = build(card.architecture, Request(card))
    load_weights(fresh.net, model.net.state_dict(), card.architecture, other_classes=True)
    return fresh


def _checkpoint_file(weights: str | None) -> Path | None:
    if weights is None or weights == "none" or weights.startswith("timm:"):
        return None
    path = Path(weights.removeprefix("abn:"))
    return path / WEIGHTS_FILE if path.is_dir() else path


def _load_checkpoint(model: Model, state: State, file: Path, weights: str) -> None:
    if weights.startswith("abn:") or model.card.architecture.startswith("pspnet_abn/"):
        state = from_inplace_abn(model.net, state)
    fresh = load_weights(model.net, state, file, other_classes=True)
    if file.name == WEIGHTS_FILE and file.with_name(CARD_FILE).is_file():
        # The weights of a model folder: their card knows what the tensors cannot say.
        saved, classes = read_card(file.parent), len(model.card.classes)
        model.card = model.card.model_copy(update=saved.model_dump(include={"bands", "mean", "std"}))
        if saved.classes != model.card.classes and not fresh:
            replace_class_layers(model.net, classes, classes)
            fresh = ["the last layer"]
    if fresh:
        say(f"{file} was trained for other classes. New and untrained: {', '.join(fresh)}.")
    model.trained, model.pretrained = not fresh, True


def _fill_backbone(model: Model, weights: str) -> None:
    source = create_encoder(weights.removeprefix("timm:"), model.card.bands, pretrained=True)
    encoder = model.encoder()
    if not copy_in_order(source, model.net if encoder is None else encoder):
        raise UserError(
            f"{weights} is not the backbone of {model.card.architecture}. Name timm's version of the same "
            "network, such as timm:resnet50 or timm:mobilenetv3_large_100."
        )
    model.card = with_normalisation(model.card, source.mean, source.std)
    model.trained, model.pretrained = False, True


def _randomise(model: Model) -> None:
    for layer in model.net.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
    model.trained = model.pretrained = False
