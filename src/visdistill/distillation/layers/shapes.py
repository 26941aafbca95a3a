"""Tells from a traced tensor's shape whether it is a map, how it is laid out, and its stride."""

from dataclasses import replace

from torch import nn

from visdistill.distillation.layers.layer import Layer, shrunk
from visdistill.structures import Size

_MOST_EXTRA_TOKENS = 16
_POWERS_OF_TWO = [2**exponent for exponent in range(10)]
_MERGES = (1, 2, 4, 8)
"""By how much a grid may have shrunk since a convolution gave it: Swin merges patches without one."""


def stride_of(grid: Size, image: Size) -> int:
    side = 0 if image[0] >= image[1] else 1
    rounded_up = [stride for stride in _POWERS_OF_TWO if shrunk(image, stride) == grid]
    rounded_down = [stride for stride in _POWERS_OF_TWO if (image[0] // stride, image[1] // stride) == grid]
    return next(iter(rounded_up + rounded_down), max(1, round(image[side] / grid[side])))


def laid_out(layer: Layer, image: Size, grids: list[tuple[str, Size]], module: nn.Module | None) -> Layer:
    """The layer, whose shape is still the raw one, as a C×H×W map if it is one in any layout.

    `grids` are the outputs of the convolutions that have run so far.
    """
    if len(layer.shape) == 3:
        if _channels_are_last(layer.shape, image, {size for _, size in grids}, module):
            height, width, channels = layer.shape
            layer = replace(layer, shape=(channels, height, width), layout="channels_last")
    elif len(layer.shape) == 2:
        layer = _tokens_on_grid(layer, grids)
    if layer.is_map and min(layer.shape) > 0:
        return replace(layer, stride=stride_of((layer.shape[1], layer.shape[2]), image))
    return layer


def _channels_are_last(
    shape: tuple[int, ...], image: Size, grids: set[Size], module: nn.Module | None
) -> bool:
    def misfit(height: int, width: int) -> float:
        """By how many cells a grid misses the image's proportions."""
        return abs(height * image[1] - width * image[0]) / max(image)

    if isinstance(module, nn.Conv2d):
        return False
    known = {shrunk(size, factor) for size in grids for factor in _MERGES}
    if (shape[1:] in known) != (shape[:2] in known):
        return shape[:2] in known and misfit(shape[1], shape[2]) > misfit(shape[0], shape[1])
    first, last = misfit(shape[1], shape[2]), misfit(shape[0], shape[1])
    if first > 1 or last > 1:
        return last <= 1
    # Swin's first stage is 96×96×96 on a 384-pixel image: only the kind of module tells.
    kinds = {type(part) for part in module.modules()} if module else set()
    return nn.Linear in kinds and nn.Conv2d not in kinds


def _tokens_on_grid(layer: Layer, grids: list[tuple[str, Size]]) -> Layer:
    tokens, channels = layer.shape
    for factor in _MERGES:
        for path, size in reversed(grids):
            height, width = shrunk(size, factor)
            extra = tokens - height * width
            # Only a patch embedding, the first convolution or the latest, is followed by extra tokens.
            embeds = factor == 1 and height * width > 1 and path in (grids[0][0], grids[-1][0])
            if extra == 0 or (embeds and 0 < extra <= min(_MOST_EXTRA_TOKENS, 2 * height * width)):
                return replace(layer, shape=(channels, height, width), layout="tokens", grid=(path, factor))
    return layer
