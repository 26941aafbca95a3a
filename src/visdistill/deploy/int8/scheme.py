"""One choice of the layers that compute in int8, and how it rounds each weight."""

from collections.abc import Collection
from itertools import accumulate

from onnx import NodeProto
from torch import Tensor

from visdistill.deploy.graphs import attribute
from visdistill.deploy.int8.calibration import Calibration
from visdistill.deploy.int8.layout import Layer, Layout
from visdistill.deploy.int8.rounding import (
    INT8,
    INT16,
    PAIRED,
    Rounded,
    drift_of_mean,
    round_bias,
    round_weight,
    steps_for_bias,
)

_WIDE_SHARE = 0.15
"""Of all weights, those of the smallest float layers, are stored in 16 bits. The file stays under a third."""


class Scheme:
    """Layers that compute in float still store whole numbers, so the file is small however many they are."""

    def __init__(self, layout: Layout, calibration: Calibration, int8: Collection[str]) -> None:
        self.layout, self.calibration = layout, calibration
        self.int8 = layout.completed(int8)
        self.grids = {name: calibration.grids[name] for name in layout.quantised(self.int8)}
        sizes = {weight: layout.constants[weight].numel() for weight in layout.layers}
        self.floats = [weight for weight in layout.layers if weight not in self.int8]
        smallest = sorted(self.floats, key=sizes.__getitem__)
        room = _WIDE_SHARE * sum(sizes.values())
        totals = accumulate(sizes[weight] for weight in smallest)
        self.wide = {weight for weight, total in zip(smallest, totals, strict=True) if total <= room}

    def weight(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> Rounded:
        """`weight` has its output channels first."""
        if layer.weight not in self.int8:
            return round_weight(weight, INT16 if layer.weight in self.wide else INT8)
        finest = min(self.grids[node.input[0]].step for node in layer.nodes)
        depthwise = attribute(layer.nodes[0], "group", 1) == len(weight) and weight.shape[1] == 1
        least = None if bias is None else steps_for_bias(bias, finest)
        return round_weight(weight, INT8 if depthwise else PAIRED, least)

    def bias(self, node: NodeProto, bias: Tensor, weight: Tensor, rounded: Rounded) -> Tensor | Rounded:
        """A bias that makes up for the weight's rounding on average; itself rounded, in an int8 layer."""
        if (means := self.calibration.means.get(node.input[0])) is not None:
            bias = bias - drift_of_mean(rounded.values - weight, means.to(bias.device))
        return (
            round_bias(bias, rounded, self.grids[node.input[0]].step) if node.input[1] in self.int8 else bias
        )
