"""The network that scores logit maps for holistic distillation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from visdistill.errors import UserError
from visdistill.losses.alignment import resize
from visdistill.losses.precision import full_precision


class _Halving(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.conv = spectral_norm(nn.Conv2d(channels, width, 4, stride=2, padding=1))

    def forward(self, maps: Tensor) -> Tensor:
        # Odd sides are rounded up, so that no map is too small.
        maps = F.pad(maps, (0, maps.shape[3] % 2, 0, maps.shape[2] % 2))
        return F.leaky_relu(self.conv(maps), 0.1)


class _SelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, max(1, channels // 8), 1)
        self.key = nn.Conv2d(channels, max(1, channels // 8), 1)
        self.value = nn.Conv2d(channels, channels, 1)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, maps: Tensor) -> Tensor:
        # Written out, since the gradient penalty needs a second derivative, which fused attention lacks.
        attention = (self.query(maps).flatten(2).mT @ self.key(maps).flatten(2)).softmax(2)
        return maps + self.gain * (self.value(maps).flatten(2) @ attention.mT).view_as(maps)


class Critic(nn.Module):
    """B×K×H×W logits of any size to B scores.

    `depth` spectrally normalised convolutions each halve the map and double `width`; self-attention follows
    the third and later ones. There is no batch norm, as the gradient penalty treats each image on its own.
    With `image_channels`, the critic also sees the image: bind it with `partial(critic, image=images)`.
    """

    def __init__(self, classes: int, image_channels: int = 0, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        if width < 1 or depth < 1:
            raise UserError(f"The critic has width {width} and depth {depth}. Both must be at least 1.")
        self.layers = nn.Sequential()
        channels = classes + image_channels
        for level in range(depth):
            self.layers.append(_Halving(channels, width << level))
            channels = width << level
            if level >= 2:
                self.layers.append(_SelfAttention(channels))
        self.layers.append(nn.Conv2d(channels, 1, 3, padding=1))

    @full_precision
    def forward(self, logits: Tensor, image: Tensor | None = None) -> Tensor:
        if image is not None:
            logits = torch.cat([logits, resize(image.to(logits.dtype), logits.shape[2:])], 1)
        return self.layers(logits).mean((1, 2, 3))
