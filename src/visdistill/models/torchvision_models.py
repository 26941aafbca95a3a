"""torchvision's classifiers and segmenters: `torchvision:NAME`."""

from types import ModuleType
from typing import Any

from torchvision import models

from visdistill.errors import UserError, suggest
from visdistill.models.bands import IMAGENET_MEAN, IMAGENET_STD, spread_first_convolution, with_normalisation
from visdistill.models.classes import imagenet_classes
from visdistill.models.model import Model
from visdistill.models.outputs import replace_class_layers
from visdistill.models.request import Request, downloading

_INCEPTIONS = ("googlenet", "inception_v3")


def create_classifier(spec: str, request: Request) -> Model:
    name = _name(spec, models, "classifier")
    settings: dict[str, Any] = {}
    mean, std = IMAGENET_MEAN, IMAGENET_STD
    if name in _INCEPTIONS:
        # They were trained on pixels from -1 to 1, which `transform_input` would convert to for RGB only.
        settings = {"aux_logits": False, "transform_input": False, "init_weights": not request.pretrained}
        mean = std = (0.5, 0.5, 0.5)
    if request.card.options.get("fixed_size") and name.startswith("vit"):
        settings["image_size"] = request.card.input_size[0]
    net, changes = _build(name, request, imagenet_classes(), settings)
    side = 224 if name == "maxvit_t" else getattr(net, "image_size", None)
    if side:
        changes["input_size"] = (side, side)
    card = request.describe(spec, {"fixed_size": True} if side else {}, **changes)
    model = Model(net, with_normalisation(card, mean, std))
    model.trained = request.keep_head
    return model


def create_segmenter(spec: str, request: Request) -> Model:
    name = _name(spec, models.segmentation, "segmenter")
    settings: dict[str, Any] = {}
    if not name.startswith("lraspp"):
        in_checkpoint = any(key.startswith("aux_classifier.") for key in request.checkpoint)
        settings["aux_loss"] = request.card.options.get("aux_loss", in_checkpoint or not request.checkpoint)
    own = models.get_model_weights(name).DEFAULT.meta["categories"]
    own = [label.strip("_") for label in own]
    net, changes = _build(name, request, own, settings | {"weights_backbone": None})
    stride = 16 if "mobilenet" in name else 8
    card = request.describe(spec, settings | {"size_multiple": stride}, **changes)
    model = Model(net, with_normalisation(card, IMAGENET_MEAN, IMAGENET_STD))
    model.trained = request.keep_head
    return model


def _name(spec: str, family: ModuleType, kind: str) -> str:
    name, known = spec.removeprefix("torchvision:"), models.list_models(family)
    if name not in known:
        raise UserError(f"torchvision has no {kind} called {name!r}. {suggest(name, known)}")
    return name


def _build(
    name: str, request: Request, own: list[str], settings: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    classes = len(request.card.classes)
    if request.pretrained:
        backbone = (
            name.partition("_")[2].replace("_v3_large", "v3_large_100")
            if "weights_backbone" in settings
            else ""
        )
        hint = (
            f" `timm:{backbone}` there takes only the backbone, from the Hugging Face hub."
            if backbone
            else ""
        )
        with downloading(f"torchvision:{name}", hint=hint):
            net = models.get_model(name, weights="DEFAULT", progress=False, **settings)
        if not request.keep_head:
            replace_class_layers(net, len(own), classes)
    else:
        net = models.get_model(name, weights=None, num_classes=classes, **settings)
    spread_first_convolution(net, request.card.bands)
    return net, {"classes": own} if request.keep_head else {}
