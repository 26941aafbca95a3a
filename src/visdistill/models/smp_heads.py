"""segmentation-models-pytorch's own classes."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from visdistill.models.bands import spread_first_convolution, with_normalisation
from visdistill.models.encoders import Encoder, create_encoder, is_timm, only_size, smp_weights, statistics
from visdistill.models.model import Model
from visdistill.models.request import Request, downloading
from visdistill.models.tiny import TINY_ENCODERS

# Each head's class and settings. They are smp's defaults, so that checkpoints and plain classes match.
_ASPP = {"decoder_channels": 256, "decoder_atrous_rates": [12, 24, 36]}
SMP_HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "deeplabv3": ("DeepLabV3", {"encoder_output_stride": 8, **_ASPP, "decoder_aspp_separable": False}),
    "deeplabv3plus": (
        "DeepLabV3Plus",
        {"encoder_output_stride": 16, **_ASPP, "decoder_aspp_separable": True},
    ),
    "segformer": ("Segformer", {"decoder_segmentation_channels": 256}),
    "unet": ("Unet", {"decoder_channels": [256, 128, 64, 32, 16]}),
    "fpn": ("FPN", {"decoder_pyramid_channels": 256, "decoder_segmentation_channels": 128}),
}
_LENT = "visdistill"


def create_smp(head: str, name: str, request: Request) -> Model:
    import segmentation_models_pytorch as smp

    card, (class_name, defaults) = request.card, SMP_HEADS[head]
    settings = {key: card.options.get(key, default) for key, default in defaults.items()}

    def build(encoder_name: str, weights: str | bool | None) -> Any:
        return getattr(smp, class_name)(
            encoder_name, encoder_weights=weights, classes=len(card.classes), **settings
        )

    net = None
    if smp_name := _smp_name(name, request):
        native = smp_name == name
        weights = smp_weights(name, request.pretrained) if native else request.pretrained or None
        # These are how smp and timm refuse an encoder that lacks the head's strides.
        with downloading(name, request.pretrained), suppress(ValueError, TypeError, AssertionError):
            net = build(smp_name, weights)
    if net is not None:
        spread_first_convolution(net.encoder, card.bands)
        (mean, std), origin = statistics(name, native), {"encoder_name": smp_name}
    else:
        stride = settings.get("encoder_output_stride", 32)
        encoder = create_encoder(name, card.bands, request.pretrained, stride, card.options)
        smp.encoders.encoders[_LENT] = {"encoder": lambda **_: _LentEncoder(encoder), "params": {}}
        try:
            net = build(_LENT, None)
        finally:
            del smp.encoders.encoders[_LENT]
        mean, std, origin = encoder.mean, encoder.std, {"encoder_name": None, **encoder.options}
    card = request.describe(f"{head}/{name}", settings | origin | {"size_multiple": 32})
    return Model(net, with_normalisation(card, mean, std))


def _smp_name(name: str, request: Request) -> str | None:
    """What smp calls the encoder, or `None` if it cannot run it at any size."""
    from segmentation_models_pytorch.encoders import encoders

    saved = request.card.options.get("encoder_name", "")
    if saved is None or name in TINY_ENCODERS or name.startswith("hf:"):
        return None
    wraps_timm = any(key.startswith("encoder.model.") for key in request.checkpoint)
    from_native = name in encoders and bool(request.checkpoint) and not wraps_timm
    if saved == name or from_native or not is_timm(name):
        return name
    return None if only_size(name) else f"tu-{name}"


class _LentEncoder(nn.Module):
    """One of our encoders in the shape that smp's classes expect."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.pyramid = encoder
        self.out_channels = [3, 0, *encoder.channels]
        self.output_stride = encoder.strides[-1]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.pyramid(images)
        batch, _, height, width = images.shape
        no_stride_2 = torch.empty(
            batch, 0, height // 2, width // 2, dtype=maps[0].dtype, device=images.device
        )
        return [images, no_stride_2, *maps]

    def set_in_channels(self, *_: object, **__: object) -> None:
        """The encoder was built for its bands."""

    def make_dilated(self, _: int) -> None:
        """The encoder was built for its stride."""
