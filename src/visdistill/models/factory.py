"""Every form of MODEL."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from visdistill.errors import UserError
from visdistill.models.architectures import build
from visdistill.models.bands import pick_bands
from visdistill.models.card import ModelCard
from visdistill.models.custom import PASSED, is_own_code, looks_trained
from visdistill.models.folder import CARD_FILE, load_model
from visdistill.models.guided import RANDOM_GUIDE, has_taught_guide
from visdistill.models.model import Model
from visdistill.models.request import Request
from visdistill.models.tiny import TINY_ENCODERS
from visdistill.models.weights import Weights, randomise, with_new_head


def create_model(
    spec: str | Path | nn.Module,
    card: ModelCard,
    *,
    weights: str | Path | None = None,
    keep_head: bool = False,
    trust: Sequence[str] = (),
) -> Model:
    """A model for the data that the draft `card` describes, in training mode on the CPU.

    The draft has no architecture yet and holds the data's own mean and std. With `keep_head`, a model that
    has a trained head keeps it, and its card names that head's classes. A module that is passed in is copied.
    """
    chosen = Weights(weights)
    if isinstance(spec, Model):
        model = _reuse(copy.deepcopy(spec).cpu(), card, chosen, keep_head)
        vars(model).pop("forward", None)  # The resizing that `load` adds must not reach an export.
    elif not isinstance(spec, nn.Module) and _is_folder(spec):
        model = _reuse(load_model(spec, trust), card, chosen, keep_head)
    else:
        model = _create(str(spec) if isinstance(spec, Path) else spec, card, chosen, keep_head)
    if chosen.random and has_taught_guide(model.card.architecture, model.card.options):
        model.card = model.card.model_copy(update={"options": model.card.options | {RANDOM_GUIDE: True}})
    return chosen.load_into(model, keep_head).train()


def _is_folder(spec: str | Path) -> bool:
    path = Path(spec)
    if path.is_file():
        raise UserError(
            f"{path} is a file. Give a model folder, or name the architecture and give a checkpoint as "
            "--weights (--teacher-weights, --student-weights). An .onnx file cannot train or teach."
        )
    # Only a name with a prefix such as `hf:` has more than the one slash after its head.
    is_path = (
        path.is_absolute() or str(spec).startswith(".") or (len(path.parts) > 2 and ":" not in str(spec))
    )
    # An output folder that happens to be called `resnet50` does not hide the encoder while it holds no model.
    return (path / CARD_FILE).is_file() or is_path


def _create(spec: str | nn.Module, draft: ModelCard, weights: Weights, keep_head: bool) -> Model:
    own_code = is_own_code(spec)
    has_head = keep_head and (weights.pretrained or own_code)
    model = build(spec, Request(draft, weights.pretrained, has_head, weights.state))
    if own_code:
        # Only the user knows what their network has learned. Asking to keep its head says that it has.
        model.trained, model.pretrained = keep_head, looks_trained(model.net)
        if weights.random:
            randomise(model)
    elif weights.random or str(spec).rpartition("/")[2] in TINY_ENCODERS:
        model.pretrained = False
    if not draft.eight_bit:
        picked = pick_bands(model.card.bands, draft.bands)
        statistics = {"mean": [draft.mean[i] for i in picked], "std": [draft.std[i] for i in picked]}
        model.card = model.card.model_copy(update=statistics)
    return model


def _reuse(model: Model, draft: ModelCard, weights: Weights, keep_head: bool) -> Model:
    """A saved model keeps its bands and normalisation, which are part of what it has learned."""
    saved = model.card
    if saved.task != draft.task:
        raise UserError(
            f"The model ({saved.architecture}) is for {saved.task}, but the data is for {draft.task}. Choose "
            "another model."
        )
    if not keep_head:
        taken = {"classes", "class_ids", "subset", "max_side"}
        if not (saved.options.get("fixed_size") or saved.architecture.startswith(("py:", PASSED))):
            taken.add("input_size")
        card = saved.model_copy(update=draft.model_dump(include=taken))
        if draft.classes != saved.classes:
            model = with_new_head(model, card)
        model.card = card
    if weights.random:
        randomise(model)
    return model
