"""Restating operators in forms that compute the same, and that runtimes have fast kernels for."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto
from torch import Tensor

from visdistill.deploy.graphs import Probe, add_constant, attribute, constant, pruned


def streamline(model: ModelProto, images: Sequence[Tensor]) -> ModelProto:
    """`images` must differ in every way in which the sizes that the graph takes can."""
    _pool_globally(model)
    _resize_by_factors(model, images)
    return pruned(model)


def _pool_globally(model: ModelProto) -> None:
    """A mean over height and width as a pooling, which keeps a runtime's blocked or int8 layout."""
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}
    for node in model.graph.node:
        if node.op_type == "ReduceMean" and ranks.get(node.input[0]) == 4 and attribute(node, "keepdims", 1):
            axes = constant(model, node.input[-1])
            if axes is not None and sorted(axes % 4) == [2, 3]:
                node.op_type = "GlobalAveragePool"
                del node.input[1:], node.attribute[:]


def _resize_by_factors(model: ModelProto, images: Sequence[Tensor]) -> None:
    """A size that is computed, but is always the same multiple of the input's, as that constant factor."""
    resizes = [node for node in model.graph.node if node.op_type == "Resize" and len(node.input) == 4]
    if not resizes:
        return
    probe = Probe(model, (name for node in resizes for name in (node.input[0], node.output[0])))
    shapes = [{name: value.shape for name, value in probe(image).items()} for image in images]
    for node in resizes:
        factors = np.array([np.divide(shape[node.output[0]], shape[node.input[0]]) for shape in shapes])
        if (factors == factors[0].round()).all() and factors.max() > 1:
            node.input[2:] = [add_constant(model, f"{node.output[0]}.factors", factors[0].astype(np.float32))]
