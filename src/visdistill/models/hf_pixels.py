"""What a transformers model expects of its pixels, measured on its own image processor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from visdistill.errors import UserError
from visdistill.models.bands import IMAGENET_MEAN, IMAGENET_STD, RGB

_BLACK_THEN_PRIMARIES = ("#000000", "#ff0000", "#00ff00", "#0000ff")


class Pixels(NamedTuple):
    """Each holds red, green and blue. The statistics are on a 0 to 1 scale."""

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    channels: tuple[int, ...] = (0, 1, 2)
    """The input channel that each colour goes to."""


def measure(processor: Any, spec: str) -> Pixels:
    """The settings file does not tell: each class has its own defaults, and some swap or rescale colours."""
    pictures = [Image.new("RGB", (32, 32), colour) for colour in _BLACK_THEN_PRIMARIES]
    values = processor(pictures, return_tensors="pt")["pixel_values"].double()
    middles = values[..., values.shape[-2] // 2, values.shape[-1] // 2]
    if middles.shape != (4, 3):
        raise UserError(f"{spec} does not take plain colour images. Choose another model.")
    gains, channels = (middles[1:] - middles[0]).max(1)
    mean, std = (torch.stack([-middles[0, channels], torch.ones(3)]) / gains).round(decimals=5).tolist()
    return Pixels(tuple(mean), tuple(std), tuple(channels.tolist()))


@torch.no_grad()
def take_rgb(net: nn.Module, channels: Sequence[int], bands: Sequence[str] = RGB) -> None:
    """Reorders the first filters of a network that learned from blue, green and red, as MobileViT did.

    `channels` is as in `Pixels`. Filters for other bands than the three colours stay as they are.
    """
    if sorted(bands) != sorted(RGB):
        return
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3 and layer.groups == 1:
            layer.weight.copy_(layer.weight[:, [channels[RGB.index(band)] for band in bands]])
            return
