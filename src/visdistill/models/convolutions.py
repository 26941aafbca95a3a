"""The same gradients by quicker routes, for the convolutions whose backward pass is slow on a CPU.

oneDNN has no quick backward kernel for a dilated convolution, nor for most depthwise ones in bf16. Those
few layers take half of a DeepLab's step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn import grad


@contextmanager
def quick_gradients(net: nn.Module) -> Iterator[None]:
    """Within this block only, so that nothing that exports or copies the network later meets the change."""
    layers = [layer for layer in net.modules() if _is_slow(layer)]
    for layer in layers:
        vars(layer)["_conv_forward"] = MethodType(_convolve, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_conv_forward"]


def _is_slow(layer: Any) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    depthwise = 1 < layer.groups == layer.in_channels == layer.out_channels
    if layer.dilation == (1, 1):
        return depthwise and layer.weight.is_cpu
    reach = [step * (side - 1) / 2 for step, side in zip(layer.dilation, layer.kernel_size, strict=True)]
    keeps_size = (
        layer.stride == (1, 1) and list(layer.padding) == reach and all(n % 2 for n in layer.kernel_size)
    )
    return keeps_size and (depthwise or layer.groups == 1) and layer.weight.is_cpu


def _convolve(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    half = torch.is_autocast_enabled("cpu")
    if not (torch.is_grad_enabled() and maps.ndim == 4 and (half or layer.dilation != (1, 1))):
        return nn.Conv2d._conv_forward(layer, maps, weight, bias)
    maps = maps.to(torch.get_autocast_dtype("cpu")) if half else maps
    return _Convolution.apply(maps, weight, bias, (layer.stride, layer.padding, layer.dilation, layer.groups))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.geometry = geometry
        return F.conv2d(maps, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), geometry = ctx.saved_tensors, ctx.geometry
        stride, padding, dilation, groups = geometry
        of_maps = of_weight = None
        if groups == 1:
            if ctx.needs_input_grad[0]:
                of_maps = torch.ops.aten.convolution_backward(
                    upstream,
                    maps,
                    weight.to(maps.dtype),
                    None,
                    stride,
                    padding,
                    dilation,
                    False,
                    (0, 0),
                    1,
                    (True, False, False),
                )[0]
            of_weight = _tap_by_tap(maps, upstream, weight, dilation)
        elif dilation == (1, 1):
            wide = torch.promote_types(maps.dtype, weight.dtype)
            of_maps, of_weight, _ = torch.ops.aten.convolution_backward(
                upstream.to(wide),
                maps.to(wide),
                weight,
                None,
                stride,
                padding,
                dilation,
                False,
                (0, 0),
                groups,
                (True, True, False),
            )
        else:
            of_maps = F.conv2d(upstream, weight.flip(2, 3).to(maps.dtype), None, *geometry)
            near = [side // 2 for side in weight.shape[2:]]
            maps, dense = (_interleaved(part, dilation).to(weight.dtype) for part in (maps, upstream))
            of_weight = grad.conv2d_weight(maps, weight.shape, dense, padding=near, groups=groups)
        of_bias = upstream.sum((0, 2, 3), dtype=weight.dtype) if ctx.needs_input_grad[2] else None
        return of_maps, of_weight, of_bias, None


def _tap_by_tap(maps: Tensor, upstream: Tensor, weight: Tensor, dilation: tuple[int, int]) -> Tensor:
    """The weight's gradient as one matrix product a tap, over the cells where that tap sees no padding."""
    found = weight.new_zeros(*weight.shape[2:], *weight.shape[:2])
    maps, upstream = maps.permute(0, 2, 3, 1), upstream.permute(0, 2, 3, 1)
    (height, width), (rows, columns) = maps.shape[1:3], weight.shape[2:]
    for row, column in product(range(rows), range(columns)):
        down, right = (row - rows // 2) * dilation[0], (column - columns // 2) * dilation[1]
        if abs(down) < height and abs(right) < width:
            found[row, column] = _shifted(upstream, -down, -right).T @ _shifted(maps, down, right)
    return found.permute(2, 3, 0, 1)


def _shifted(cells: Tensor, down: int, right: int) -> Tensor:
    """B×H×W×C to N×C, without the first `down` rows and `right` columns; if negative, the last."""
    rows, columns = (slice(shift, None) if shift >= 0 else slice(shift) for shift in (down, right))
    return cells[:, rows, columns].flatten(0, 2)


def _interleaved(maps: Tensor, dilation: tuple[int, int]) -> Tensor:
    """Cells that lie a dilation apart become neighbours, in one image for each offset."""
    rows, columns = dilation
    cells = F.pad(maps, (0, -maps.shape[3] % columns, 0, -maps.shape[2] % rows)).permute(0, 2, 3, 1)
    cells = cells.unflatten(2, (-1, columns)).unflatten(1, (-1, rows))
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(0, 2).permute(0, 3, 1, 2)
