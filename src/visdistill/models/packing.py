"""Keeping a frozen convolution's weights in the precision and the order that the CPU's kernel reads.

PyTorch otherwise converts and reorders them in every call.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def pack_weights(net: nn.Module) -> None:
    """For a network whose weights never change again, and whose maps may be channels-last."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in net.modules():
            if (
                type(layer) is nn.Conv2d
                and layer.padding_mode == "zeros"
                and isinstance(layer.padding, tuple)
            ):
                vars(layer)["_conv_forward"] = _PackedConvolution(layer)


class _PackedConvolution:
    def __init__(self, layer: nn.Conv2d) -> None:
        # Not the layer itself: a cycle would keep a dropped network in memory.
        self._geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self._packed: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}

    def __call__(self, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry, operators = self._geometry, torch.ops.mkldnn
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else maps.dtype
        has_kernel = dtype == torch.float32 or (
            dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        )
        usual = maps.is_cpu and maps.ndim == 4 and maps.numel() and weight.dtype == torch.float32
        if not (has_kernel and usual) or maps.requires_grad or torch.compiler.is_compiling():
            padding, stride, dilation, groups = geometry
            return F.conv2d(maps, weight, bias, stride, padding, dilation, groups)
        if dtype not in self._packed:
            packed = operators._reorder_convolution_weight(weight.to(dtype), *geometry, maps.shape)
            self._packed[dtype] = packed, None if bias is None else bias.to(dtype)
        maps = maps.to(dtype).contiguous(memory_format=torch.channels_last)
        return operators._convolution_pointwise(maps, *self._packed[dtype], *geometry, "none", [], "")

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be copied, so a copy packs its own."""
        return {"_geometry": self._geometry, "_packed": {}}
