"""`mobile`: a light top-down segmentation head, quick to train on a CPU and kind to int8."""

from torch import Tensor, nn

from visdistill.models.encoders import Encoder
from visdistill.models.guided import GuidedEncoder
from visdistill.models.layers import conv_norm, conv_norm_relu
from visdistill.models.resizing import resize

# The decoder's width for encoders of up to so many million parameters.
_WIDTHS = {0.2: 32, 2: 64, 8: 96, 16: 128, float("inf"): 192}


def default_width(encoder: nn.Module) -> int:
    millions = sum(weight.numel() for weight in encoder.parameters()) / 1e6
    return next(width for limit, width in _WIDTHS.items() if millions <= limit)


class MobileDecoder(nn.Module):
    """Four maps, finest first, to one of `width // 2` channels at stride 4.

    Each level adds the coarser result to a 1×1 projection of the encoder's map. The dense 3×3 convolutions
    work at strides 32 to 8, which together hold a third as many pixels as stride 4 alone.
    """

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        slim = width // 2
        widths = (width, width, width, slim)
        self.laterals = nn.ModuleList(map(conv_norm, reversed(channels), widths))
        # No batch norm on the pooled vector, whose statistics would rest on a handful of values.
        self.context = nn.Conv2d(width, width, 1)
        self.stages = nn.ModuleList(
            [
                conv_norm_relu(width, width, 3),
                conv_norm_relu(width, width, 3),
                conv_norm_relu(width, slim, 3),
                nn.Sequential(
                    nn.Conv2d(slim, slim, 3, padding=1, groups=slim, bias=False), *conv_norm_relu(slim, slim)
                ),
            ]
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        coarser = None
        for level, lateral, stage in zip(reversed(maps), self.laterals, self.stages, strict=True):
            own = lateral(level)
            if coarser is None:
                above = self.context(own.mean((2, 3), keepdim=True))
            else:
                above = resize(coarser, own.shape[2:])
            coarser = stage((own + above).relu_())
        assert coarser is not None
        return coarser


class MobileSegmenter(nn.Module):
    """Normalised B×C×H×W images to B×K×H/4×W/4 logits."""

    def __init__(self, encoder: Encoder | GuidedEncoder, classes: int, width: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = MobileDecoder(encoder.channels, width)
        self.classifier = nn.Conv2d(width // 2, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.decoder(self.encoder(images)))
