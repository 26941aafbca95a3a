"""Segmentation models by name."""

from collections.abc import Callable
from functools import partial

from visdistill.errors import UserError, suggest
from visdistill.models import guided, huggingface, mobile, pspnet, torchvision_models
from visdistill.models.bands import IMAGENET_MEAN, IMAGENET_STD, with_normalisation
from visdistill.models.encoders import create_encoder
from visdistill.models.model import Model
from visdistill.models.request import Request
from visdistill.models.smp_heads import SMP_HEADS, create_smp


def _create_mobile(head: str, name: str, request: Request) -> Model:
    card = request.card
    encoder = create_encoder(name, card.bands, request.pretrained, options=card.options)
    width = card.options.get("width", mobile.default_width(encoder))
    net = mobile.MobileSegmenter(encoder, len(card.classes), width)
    card = request.describe(f"{head}/{name}", {"width": width, "size_multiple": 32, **encoder.options})
    return Model(net, with_normalisation(card, encoder.mean, encoder.std))


def _create_guided(head: str, name: str, request: Request) -> Model:
    card = request.card
    width = card.options.get("width", guided.DECODER_WIDTH)
    magnification = card.options.get("magnification", guided.default_magnification(card.input_size))
    own = create_encoder(name, card.bands, request.pretrained, options=card.options)
    encoder = guided.GuidedEncoder(own, card.bands, request.pretrained, magnification)
    net = mobile.MobileSegmenter(encoder, len(card.classes), width)
    options = {"width": width, "magnification": magnification, "size_multiple": 32, **own.options}
    card = request.describe(f"{head}/{name}", card.options | options)
    # The guide's statistics, as it cannot adapt to others.
    return Model(net, with_normalisation(card, IMAGENET_MEAN, IMAGENET_STD))


def _create_pspnet(head: str, name: str, request: Request, leak: float = 0) -> Model:
    card = request.card
    encoder = create_encoder(name, card.bands, request.pretrained, 8, card.options)
    width = card.options.get("width", pspnet.default_width(encoder))
    net = pspnet.PSPNet(encoder, len(card.classes), width, leak)
    options = {"width": width, "size_multiple": 32 if encoder.stretched else 8, **encoder.options}
    return Model(
        net, with_normalisation(request.describe(f"{head}/{name}", options), encoder.mean, encoder.std)
    )


HEADS: dict[str, Callable[[str, str, Request], Model]] = {
    "mobile": _create_mobile,
    "guided": _create_guided,
    "pspnet": _create_pspnet,
    "pspnet_abn": partial(_create_pspnet, leak=0.01),
    **dict.fromkeys(SMP_HEADS, create_smp),
}


def create_segmenter(spec: str, request: Request) -> Model:
    if spec.startswith("torchvision:"):
        return torchvision_models.create_segmenter(spec, request)
    if spec.startswith("hf:"):
        source = huggingface.Source(spec, request.card.options)
        if source.supports("AutoModelForSemanticSegmentation"):
            return huggingface.create_segmenter(source, request)
        return _create_mobile("mobile", spec, request)
    head, name = spec.split("/", 1) if "/" in spec else ("mobile", spec)
    if head not in HEADS:
        raise UserError(
            f"{spec!r} is no model folder, and {head!r} is no segmentation head. {suggest(head, HEADS)}"
        )
    return HEADS[head](head, name.removeprefix("tu-"), request)
