"""Looking into an ONNX graph, and adding to it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from visdistill.deploy.onnx_model import INPUT, open_session


class Probe:
    """Runs a graph and returns tensors from inside it."""

    def __init__(self, model: ModelProto, names: Iterable[str]) -> None:
        self.names = list(dict.fromkeys(names))
        opened = ModelProto()
        opened.CopyFrom(model)
        shown = {output.name for output in model.graph.output}
        opened.graph.output.extend(ValueInfoProto(name=name) for name in self.names if name not in shown)
        self._session = open_session(opened.SerializeToString())

    def __call__(self, image: Tensor) -> dict[str, Tensor]:
        values = self._session.run(self.names, {INPUT: image.contiguous().numpy()})
        return dict(zip(self.names, map(torch.from_numpy, values), strict=True))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def constant(model: ModelProto, name: str) -> np.ndarray | None:
    return next((numpy_helper.to_array(one) for one in model.graph.initializer if one.name == name), None)


def add_constant(model: ModelProto, name: str, value: Any) -> str:
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def replace_nodes(model: ModelProto, nodes: list[NodeProto]) -> None:
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def pruned(model: ModelProto) -> ModelProto:
    """Without the nodes and constants that no output needs."""
    return onnx_ir.to_proto(RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model)
