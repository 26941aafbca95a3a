"""Any timm, smp, transformers or built-in network as a feature pyramid."""

import inspect
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from visdistill.errors import UserError, suggest
from visdistill.models import huggingface
from visdistill.models.bands import IMAGENET_MEAN, IMAGENET_STD, spread_first_convolution
from visdistill.models.coco_resnet import COCO_RESNET, load_coco_weights
from visdistill.models.request import downloading
from visdistill.models.resizing import nearest_multiple, resize
from visdistill.models.tiny import TINY_ENCODERS, TinyNet
from visdistill.structures import Size

_PROBE_SIZE = (64, 64)


class Encoder(nn.Module):
    """Normalised B×C×H×W images to four maps, finest first, described by `channels` and `strides`.

    The strides are 4, 8, 16 and 32, capped at `output_stride`. A network whose own maps have other sizes (a
    plain ViT, or one that cannot be dilated) has them resized. `mean` and `std` are the RGB statistics of its
    pretraining, on a 0 to 1 scale. `options` is what `create_encoder` needs to build it again offline.
    """

    def __init__(self, model: nn.Module, output_stride: int, patch: int = 1, only_size: Size | None = None):
        super().__init__()
        self.model, self.patch, self.only_size = model, patch, only_size
        self.mean: Sequence[float] = IMAGENET_MEAN
        self.std: Sequence[float] = IMAGENET_STD
        self.options: dict[str, Any] = {}
        self.strides = [min(stride, output_stride) for stride in (4, 8, 16, 32)]
        with torch.no_grad():
            maps = self.eval()._own_maps(torch.zeros(1, 3, *_PROBE_SIZE))
        self.train()
        self.channels = [level.shape[1] for level in maps]
        self.stretched = [tuple(level.shape[2:]) for level in maps] != self._sizes(_PROBE_SIZE) or bool(
            only_size
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self._own_maps(images)
        if not self.stretched:
            return maps
        return [resize(level, size) for level, size in zip(maps, self._sizes(images.shape[2:]), strict=True)]

    def _sizes(self, size: Sequence[int]) -> list[Size]:
        return [((size[0] + step - 1) // step, (size[1] + step - 1) // step) for step in self.strides]

    def _own_maps(self, images: Tensor) -> list[Tensor]:
        if self.only_size or self.patch > 1:
            images = resize(images, self.only_size or nearest_multiple(images.shape[2:], self.patch))
        maps = self._run(images)[-4:]
        return [maps[0]] * (4 - len(maps)) + maps

    def _run(self, images: Tensor) -> list[Tensor]:
        return list(self.model(images))


class _TimmEncoder(Encoder):
    def _run(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images)
        if self.patch > 1:
            # timm drops a ViT's final norm, without which a few tokens are far larger than the rest.
            tokens = maps[-1].permute(0, 2, 3, 1)
            return [F.layer_norm(tokens, tokens.shape[-1:]).permute(0, 3, 1, 2)]
        if getattr(self.model, "output_fmt", None) == "NHWC":
            return [level.permute(0, 3, 1, 2) for level in maps]
        return list(maps)


class _TransformersEncoder(Encoder):
    def _run(self, images: Tensor) -> list[Tensor]:
        return huggingface.feature_maps(self.model, images, self.patch)


def create_encoder(
    name: str,
    bands: Sequence[str],
    pretrained: bool,
    output_stride: int = 32,
    options: dict[str, Any] | None = None,
) -> Encoder:
    """`options` is a saved `Encoder.options`, or a card's options into which that was merged."""
    encoder: Encoder
    if name in TINY_ENCODERS:
        encoder = Encoder(TinyNet(**TINY_ENCODERS[name]), output_stride)
    elif name == COCO_RESNET:
        encoder = _timm_encoder("resnet50", False, output_stride)
        if pretrained:
            load_coco_weights(encoder.model)
    elif name.startswith("hf:"):
        source = huggingface.Source(name, options or {})
        model, patch = source.encoder(pretrained)
        encoder = _TransformersEncoder(model, output_stride, patch)
        encoder.mean, encoder.std, encoder.options = source.mean, source.std, source.options
    else:
        if is_timm(name):
            encoder = _timm_encoder(name, pretrained, output_stride)
        else:
            encoder = _smp_encoder(name, pretrained, output_stride)
        encoder.mean, encoder.std = statistics(name)
    spread_first_convolution(encoder, bands)
    return encoder


def is_timm(name: str) -> bool:
    if not timm.is_model(name):
        return False
    if "." in name and name not in (tagged := timm.list_pretrained(name.partition(".")[0] + ".*")):
        raise UserError(f"timm has no weights called {name!r}. {suggest(name, tagged)}")
    return True


def only_size(name: str) -> Size | None:
    """The input size of a timm model that is built for a single one."""
    config = timm.get_pretrained_cfg(name)
    return tuple(config.input_size[1:]) if config and config.fixed_input_size else None


def statistics(name: str, native_smp: bool = False) -> tuple[Sequence[float], Sequence[float]]:
    """The RGB mean and standard deviation of an encoder's pretraining, on a 0 to 1 scale."""
    if not native_smp and (config := timm.is_model(name) and timm.get_pretrained_cfg(name)):
        return config.mean, config.std
    # smp keeps these on the hub, and a network that is built without its weights must not go there.
    if name.startswith(("inception", "xception", "timm-tf_efficientnet_lite")):
        return (0.5,) * 3, (0.5,) * 3
    if name.startswith("dpn"):
        return (124 / 255, 117 / 255, 104 / 255), (1 / (0.0167 * 255),) * 3
    return IMAGENET_MEAN, IMAGENET_STD


def smp_weights(name: str, pretrained: bool) -> str | None:
    """What smp calls the default weights of one of its own encoders."""
    from segmentation_models_pytorch.encoders import encoders

    if name not in encoders:
        known = dict.fromkeys([*TINY_ENCODERS, *timm.list_models(), *encoders])
        raise UserError(
            f"{name!r} is neither a model folder nor a timm or smp encoder. {suggest(name, known)}"
        )
    return next(iter(encoders[name]["pretrained_settings"])) if pretrained else None


def _timm_encoder(name: str, pretrained: bool, output_stride: int) -> Encoder:
    size, any_size = only_size(name), {}
    if size:
        with torch.device("meta"):
            accepted = inspect.signature(type(timm.create_model(name))).parameters
        switches = {"dynamic_img_size": True, "strict_img_size": False}
        any_size = {key: value for key, value in switches.items() if key in accepted}

    def build(**settings: Any) -> Any:
        return timm.create_model(name, pretrained, features_only=True, **any_size, **settings)

    with downloading(name, pretrained):
        try:
            model = build(output_stride=output_stride) if output_stride < 32 else build()
        except (TypeError, AssertionError):  # timm's two ways to say that a network cannot be dilated
            model = build()
    strides = model.feature_info.reduction()
    patch = strides[0] if len(set(strides)) == 1 else 1
    return _TimmEncoder(model, output_stride, patch, None if any_size else size)


def _smp_encoder(name: str, pretrained: bool, output_stride: int) -> Encoder:
    from segmentation_models_pytorch.encoders import get_encoder

    weights = smp_weights(name, pretrained)
    with downloading(name, pretrained):
        try:
            model = get_encoder(name, weights=weights, output_stride=output_stride)
        except ValueError:  # it cannot be dilated
            model = get_encoder(name, weights=weights)
    return Encoder(model, output_stride)
