"""`guided`: a teacher whose encoder finds the outlines while a frozen DINOv2 says what lies within them.

DINOv2 tells things apart from very few labels, but only patch by patch, and fine-tuning it costs three times
as much as running it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from visdistill.models.bands import spread_first_convolution
from visdistill.models.dinov2 import PATCH, create_dinov2
from visdistill.models.encoders import Encoder
from visdistill.models.layers import conv_norm_relu
from visdistill.models.resizing import nearest_multiple, resize
from visdistill.structures import Size

DECODER_WIDTH = 128
GUIDE_FEATURES = "encoder.semantics"
"""The path of the guide's last features, which it learned to keep under flips and crops."""
RANDOM_GUIDE = "random_guide"
"""An option of the card, set if the guide started from random weights. Being frozen, it keeps them."""

_BLOCKS = (5, 8, 11)
_WIDTH = 192
_LEAST_SIDE = 16 * PATCH


def has_taught_guide(architecture: str, options: Mapping[str, Any]) -> bool:
    return architecture.startswith("guided/") and not options.get(RANDOM_GUIDE)


def default_magnification(crop: Size) -> float:
    """Small tiles are enlarged, to hold about as many patches as DINOv2 learned from."""
    return round(max(1, _LEAST_SIDE / math.sqrt(math.prod(crop))), 2)


class GuidedEncoder(nn.Module):
    """The encoder's four maps, with the guide's features joined to the coarser three."""

    def __init__(self, encoder: Encoder, bands: Sequence[str], pretrained: bool, magnification: float):
        super().__init__()
        self.own, self.magnification = encoder, magnification
        self.guide = create_dinov2(pretrained).requires_grad_(False)
        spread_first_convolution(self.guide, bands)
        self.semantics = nn.Identity()
        """The guide's last features, for a term to tap."""
        self.project = conv_norm_relu(len(_BLOCKS) * self.guide.embed_dim, _WIDTH)
        self.channels = [encoder.channels[0], *(channels + _WIDTH for channels in encoder.channels[1:])]

    def forward(self, images: Tensor) -> list[Tensor]:
        percent = round(100 * self.magnification)  # ONNX cannot round a free size.
        size = nearest_multiple([(side * percent + 50) // 100 for side in images.shape[2:]], PATCH)
        *early, last = self.guide.forward_intermediates(
            resize(images, size), indices=_BLOCKS, norm=True, intermediates_only=True
        )
        guidance = self.project(
            torch.cat([*early, self.semantics(last)], dim=1).contiguous(memory_format=torch.channels_last)
        )
        finest, *coarser = self.own(images)
        return [finest, *(torch.cat([own, resize(guidance, own.shape[2:])], dim=1) for own in coarser)]
