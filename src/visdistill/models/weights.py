"""What `--weights` can say, and giving a trained network a head for other classes."""

from pathlib import Path

from visdistill.console import say
from visdistill.errors import UserError
from visdistill.models.architectures import build
from visdistill.models.bands import with_normalisation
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
from visdistill.models.folder import CARD_FILE, WEIGHTS_FILE, read_card
from visdistill.models.guided import RANDOM_GUIDE, GuidedEncoder
from visdistill.models.hf_pixels import take_rgb
from visdistill.models.model import Model
from visdistill.models.outputs import replace_class_layers
from visdistill.models.request import Request


def card_beside(source: str | Path | None) -> ModelCard | None:
    """If the weights are a model folder's, its card, which knows what the tensors cannot say."""
    path = Path(source or "")
    folder = path.parent if path.name == WEIGHTS_FILE else path
    return read_card(folder) if source and (folder / CARD_FILE).is_file() else None


class Weights:
    """`None` for pretrained ones, `none`, `timm:ENCODER`, a checkpoint file or `abn:FILE`."""

    def __init__(self, source: str | Path | None) -> None:
        self.source = "" if source is None else str(source)
        self.pretrained = source is None
        self.random = self.source == "none"
        self.file: Path | None = None
        if not (self.pretrained or self.random or self.source.startswith("timm:")):
            path = Path(self.source.removeprefix("abn:"))
            self.file = path / WEIGHTS_FILE if path.is_dir() else path
        self.state: State = read_checkpoint(self.file) if self.file else {}

    def load_into(self, model: Model, keep_head: bool) -> Model:
        """Pretrained and random weights are the builder's business."""
        if self.file:
            return self._load_file(model, self.file, keep_head)
        if self.source.startswith("timm:"):
            self._fill_backbone(model)
        return model

    def _load_file(self, model: Model, file: Path, keep_head: bool) -> Model:
        abn = self.source.startswith("abn:") or model.card.architecture.startswith("pspnet_abn/")
        state = from_inplace_abn(model.net, self.state) if abn else self.state
        fresh = load_weights(model.net, state, file, other_classes=True)
        if fresh:
            say(f"{file} was trained for another number of classes. New and untrained: {', '.join(fresh)}.")
        model.trained, model.pretrained = not fresh, True
        if (saved := card_beside(file)) is None:
            if channels := model.card.options.get("checkpoint_channels"):
                take_rgb(model.net, channels, model.card.bands)
            return model
        wanted, known = model.card, {"bands", "stored_bands", "eight_bit", "mean", "std"}
        options = {key: value for key, value in wanted.options.items() if key != RANDOM_GUIDE}
        options |= {key: value for key, value in saved.options.items() if key == RANDOM_GUIDE}
        model.card = wanted.model_copy(update=saved.model_dump(include=known) | {"options": options})
        if fresh or saved.classes == wanted.classes:
            return model
        if not keep_head:
            return with_new_head(model, model.card)
        model.card = model.card.model_copy(update=saved.model_dump(include={"classes", "class_ids"}))
        return model

    def _fill_backbone(self, model: Model) -> None:
        name, encoder = self.source.removeprefix("timm:"), model.encoder()
        if isinstance(encoder, GuidedEncoder):
            raise UserError(
                f"{self.source} would leave the frozen guide of {model.card.architecture} random. Name the "
                f"model guided/{name}, and leave out the weights."
            )
        source = create_encoder(name, model.card.bands, pretrained=True)
        if not copy_in_order(source, model.net if encoder is None else encoder):
            raise UserError(
                f"{self.source} is not the backbone of {model.card.architecture}. Name timm's version of the "
                "same network, such as timm:resnet50 or timm:mobilenetv3_large_100."
            )
        if model.card.eight_bit:
            model.card = with_normalisation(model.card, source.mean, source.std)
        model.trained, model.pretrained = False, True


def with_new_head(model: Model, card: ModelCard) -> Model:
    """The model for `card`'s classes: what it has learned stays, but for the layers that name classes."""
    old, new = len(model.card.classes), len(card.classes)
    state, stale = model.net.state_dict(), []
    if not card.architecture.startswith(PASSED):
        # Those layers are the ones whose shape follows the number of classes.
        other = card if new != old else card.model_copy(update={"classes": [*card.classes, ""]})
        probe = build(card.architecture, Request(other))
        stale = [key for key, value in probe.net.state_dict().items() if value.shape != state[key].shape]
    if stale:
        model = probe if new != old else build(card.architecture, Request(card))
        untrained = model.net.state_dict()
        model.net.load_state_dict(state | {key: untrained[key] for key in stale})
    elif new == old:
        replace_class_layers(model.net, old, new)
    else:
        raise UserError(
            f"{card.architecture} gives {old} classes, but the data has {new}. Give a network that fits, "
            "or a `py:` function that takes `num_classes`."
        )
    say(f"{card.architecture} learned other classes, so its last layer is new.")
    model.card, model.trained = card, False
    return model


def randomise(model: Model) -> None:
    """For a network that came with weights of its own."""
    for layer in model.net.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
    model.trained = model.pretrained = False
