"""Encoders that need no download and learn in seconds, for the demo and for tests."""

from torch import Tensor, nn

from visdistill.models.layers import conv_norm_relu

TINY_ENCODERS = {
    "tiny": {"widths": (8, 16, 24, 32, 48), "depths": (1, 1, 1, 1, 1)},
    "tiny_wide": {"widths": (16, 32, 64, 96, 128), "depths": (1, 2, 2, 2, 2)},
}


class TinyNet(nn.Module):
    """Five stages of 3×3 convolutions, at strides 2 to 32."""

    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(
                conv_norm_relu(inputs, width, 3, stride=2),
                *(conv_norm_relu(width, width, 3) for _ in range(depth - 1)),
            )
            for inputs, width, depth in zip((3, *widths), widths, depths, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
