"""One choice of the layers that compute in int8, and how it rounds each weight."""

from collections.abc import Collection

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
    round_bias,
    round_weight,
    steps_for_bias,
    through,
)

_WIDE_SHARE = 0.15
"""This share of the weights, in fragile float layers, takes 16 bits. The file stays under a third of fp32."""


class Scheme:
    """Layers that compute in float still store whole numbers, so the file is small however many they are."""

    def __init__(self, layout: Layout, calibration: Calibration, int8: Collection[str]) -> None:
        self.layout, self.calibration = layout, calibration
        self.int8 = layout.completed(int8)
        self.grids = {name: calibration.grids[name] for name in layout.quantised(self.int8)}
        sizes = {weight: layout.constants[weight].numel() for weight in layout.layers}
        self.floats = [weight for weight in layout.layers if weight not in self.int8]
        self.wide: set[str] = set()
        room = _WIDE_SHARE * sum(sizes.values())
        for weight in sorted(self.floats, key=lambda one: -calibration.fragility[one] / sizes[one]):
            if sizes[weight] <= room:
                self.wide.add(weight)
                room -= sizes[weight]

    def weight(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> Rounded:
        """`weight` has its output channels first."""
        likeness = self.calibration.likeness.get(layer.nodes[0].input[0], 0)
        if layer.weight not in self.int8:
            return round_weight(weight, INT16 if layer.weight in self.wide else INT8, likeness)
        finest = min(self.grids[node.input[0]].step for node in layer.nodes)
        depthwise = attribute(layer.nodes[0], "group", 1) == len(weight) and weight.shape[1] == 1
        least = None if bias is None else steps_for_bias(bias, finest)
        return round_weight(weight, INT8 if depthwise else PAIRED, likeness, least)

    def bias(self, node: NodeProto, bias: Tensor, weight: Tensor, rounded: Rounded) -> Tensor | Rounded:
        """A bias that makes up for the weight's rounding on average; itself rounded, in an int8 layer."""
        bias = bias - through(rounded.values - weight, self.calibration.means[node.input[0]].to(bias.device))
        return (
            round_bias(bias, rounded, self.grids[node.input[0]].step) if node.input[1] in self.int8 else bias
        )
