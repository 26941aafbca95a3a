"""Detectors by name, or around the user's own network."""

from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.detection import FCOS, FasterRCNN, FasterRCNN_ResNet50_FPN_Weights, RetinaNet
from torchvision.ops import FrozenBatchNorm2d

from visdistill.console import say
from visdistill.errors import UserError, suggest
from visdistill.models import huggingface
from visdistill.models.bands import spread_first_convolution, with_normalisation
from visdistill.models.card import ModelCard
from visdistill.models.checkpoints import State, load_weights
from visdistill.models.detection.assembly import HEADS, Layout, PyramidBackbone
from visdistill.models.detection.detector import Detector
from visdistill.models.detection.one_stage import OneStageDetector
from visdistill.models.detection.queries import QueryDetector
from visdistill.models.detection.two_stage import TwoStageDetector
from visdistill.models.encoders import create_encoder
from visdistill.models.request import Request, downloading

_HF_DETECTORS = "AutoModelForObjectDetection"
_LEAST_SIDE_FOR_OWN_HEAD = 384
"""Published detectors learned on large images, and do much better on a small one if it is enlarged."""


def create_detector(spec: str | nn.Module, card: ModelCard, pretrained: bool, keep_head: bool) -> Detector:
    """`card` is a draft, or a saved card whose options win. `keep_head` keeps a trained head's classes."""
    request = Request(card, pretrained, keep_head)
    if isinstance(spec, nn.Module):
        return _wrap_own(spec, request)
    if spec.startswith("torchvision:"):
        return _create_ready_made(spec, request)
    if spec.startswith("hf:"):
        source = huggingface.Source(spec, card.options)
        if source.supports(_HF_DETECTORS):
            return _create_transformers(source, request)
    head, name = spec.split("/", 1) if "/" in spec and not spec.startswith("hf:") else ("fcos", spec)
    if head not in HEADS:
        raise UserError(
            f"{spec!r} is no model folder, and {head!r} is no detection head. {suggest(head, HEADS)}"
        )
    return _assemble(head, name, request)


def _assemble(head: str, name: str, request: Request) -> Detector:
    card = request.card
    encoder = create_encoder(name, card.bands, request.pretrained, options=card.options)
    layout = Layout.model_validate(Layout.suiting(card.input_size).model_dump() | card.options)
    card = request.describe(f"{head}/{name}", layout.model_dump(mode="json") | encoder.options)
    net = HEADS[head](PyramidBackbone(encoder, layout), len(card.classes), layout)
    return _wrap(net, with_normalisation(card, encoder.mean, encoder.std))


def _create_ready_made(spec: str, request: Request) -> Detector:
    name = spec.removeprefix("torchvision:")
    known = models.list_models(models.detection, include=[f"{head}_*" for head in HEADS])
    if name not in known:
        raise UserError(
            f"{spec!r} is not one of torchvision's FCOS, RetinaNet or Faster R-CNN. {suggest(name, known)}"
        )
    keeps_head = request.pretrained and request.keep_head
    card = request.describe(spec, {})
    card = _with_coco_classes(card) if keeps_head else card
    # Always built this way: asked for weights, torchvision makes another network, with frozen layers.
    net: Any = models.get_model(name, weights=None, weights_backbone=None, num_classes=1 + len(card.classes))
    if request.pretrained:
        with downloading(
            spec, hint=" `timm:resnet50` there takes only the backbone, from the Hugging Face hub."
        ):
            source = models.get_model(name, weights="DEFAULT", progress=False)
        load_weights(net, _for_plain_batch_norm(source), spec, other_classes=True)
    spread_first_convolution(net, card.bands)
    return _wrap(net, with_normalisation(card, net.transform.image_mean, net.transform.image_std), keeps_head)


def _for_plain_batch_norm(source: nn.Module, eps: float = 1e-5) -> State:
    """The oldest weights were trained with an epsilon of 0, for which their scales can make up."""
    for norm in source.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            norm.weight *= ((norm.running_var + eps) / (norm.running_var + norm.eps)).sqrt()
    return source.state_dict()


def _create_transformers(source: huggingface.Source, request: Request) -> Detector:
    card, config = request.describe(source.spec, source.options), source.config
    own = [config.id2label[index] for index in range(config.num_labels)]
    donor, has_head = source.build(_HF_DETECTORS, pretrained=True) if request.pretrained else (None, False)
    net: Any
    if trained := has_head and request.keep_head:
        net, card = donor, _with_own_head(card, own, first_id=0)
    else:
        config.id2label = dict(enumerate(card.classes))
        net, _ = source.build(_HF_DETECTORS, pretrained=False)
        if donor is not None:
            load_weights(net, donor.state_dict(), source.spec, other_classes=True)
    for key in ("id2label", "label2id"):  # the card names the classes
        card.options["hf_config"].pop(key, None)
    spread_first_convolution(net, card.bands)
    model = QueryDetector(net, with_normalisation(card, source.mean, source.std))
    model.trained = trained
    return model


def _wrap_own(net: Any, request: Request) -> Detector:
    card, name = request.card, type(net).__name__
    if not isinstance(net, FCOS | RetinaNet | FasterRCNN):
        raise UserError(
            f"{name} is none of torchvision's FCOS, RetinaNet and FasterRCNN, whose parts a loss must reach. "
            "Pass your backbone to one of those classes, or name a transformers detector as hf:ID_OR_FOLDER."
        )
    if card.architecture:
        return _wrap(net, card)
    if isinstance(net, FasterRCNN):
        outputs, spare = net.roi_heads.box_predictor.cls_score.out_features, {1}
    else:
        outputs, spare = net.head.classification_head.num_classes, {0, 1}
    if outputs - len(card.classes) not in spare:
        coco = _with_coco_classes(card)
        if not request.keep_head or outputs != 1 + len(coco.classes):
            raise UserError(
                f"{name} was built with num_classes={outputs}, but the data has {len(card.classes)} classes. "
                f"Build it with num_classes={1 + len(card.classes)}, which counts the background."
            )
        say(f"{name} has {outputs} outputs, which are taken to be COCO's classes.")
        card = coco
    return _wrap(net, with_normalisation(card, net.transform.image_mean, net.transform.image_std))


def _wrap(net: Any, card: ModelCard, trained: bool = False) -> Detector:
    model = TwoStageDetector(net, card) if isinstance(net, FasterRCNN) else OneStageDetector(net, card)
    model.trained = trained
    return model


def _with_coco_classes(card: ModelCard) -> ModelCard:
    return _with_own_head(card, FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:], first_id=1)


def _with_own_head(card: ModelCard, names: list[str], first_id: int) -> ModelCard:
    """The card for a head that was trained elsewhere: its classes, and an input large enough for it."""
    zoom = max(1, _LEAST_SIDE_FOR_OWN_HEAD / min(card.input_size))
    size = round(zoom * card.input_size[0]), round(zoom * card.input_size[1])
    # COCO heads call all their unused outputs "N/A", and class names must differ.
    ids = list(range(first_id, first_id + len(names)))
    classes = [
        name if names.count(name) == 1 else f"{name} {id_}" for id_, name in zip(ids, names, strict=True)
    ]
    return card.model_copy(update={"classes": classes, "class_ids": ids, "input_size": size})
