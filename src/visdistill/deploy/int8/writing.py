"""A scheme as a standard graph of QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from visdistill.deploy.graphs import add_constant, replace_nodes
from visdistill.deploy.int8.layout import Layer
from visdistill.deploy.int8.rounding import Grid, Rounded
from visdistill.deploy.int8.scheme import Scheme


def write(scheme: Scheme, rounded: Iterable[str] | None = None) -> bytes:
    """The file's content. With `rounded`, only those layers' weights are: the others stay exact."""
    layout, model = scheme.layout, ModelProto()
    model.CopyFrom(layout.model)
    nodes: list[NodeProto] = []
    operands: dict[str, list[str]] = {}
    for weight in layout.layers if rounded is None else rounded:
        operands |= _add_weights(model, nodes, scheme, layout.layers[weight])
    for node in model.graph.node:
        results = list(node.output)
        if results[0] in operands:
            node.input[1:] = operands[results[0]]
        if node.op_type == "Shape" and node.input[0] in scheme.grids:
            node.input[0] += ".q"  # Or the whole map would be turned to float, only to be measured.
        node.output[:] = [f"{name}.f" if name in scheme.grids else name for name in results]
        nodes.append(node)
        for name in filter(scheme.grids.__contains__, results):
            nodes += _quantiser(model, name, scheme.grids[name])
    replace_nodes(model, nodes)

    replaced = {name for node in layout.model.graph.node if node.output[0] in operands for name in node.input}
    replaced -= {name for node in nodes for name in node.input}
    for entries in (model.graph.initializer, model.graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name in replaced:
                del entries[index]
    return model.SerializeToString()


def _quantiser(model: ModelProto, name: str, grid: Grid) -> list[NodeProto]:
    scale = [
        add_constant(model, f"{name}.s", np.float32(grid.step)),
        add_constant(model, f"{name}.z", np.uint8(grid.zero)),
    ]
    return [
        helper.make_node("QuantizeLinear", [f"{name}.f", *scale], [f"{name}.q"]),
        helper.make_node("DequantizeLinear", [f"{name}.q", *scale], [name]),
    ]


def _add_weights(
    model: ModelProto, nodes: list[NodeProto], scheme: Scheme, layer: Layer
) -> dict[str, list[str]]:
    """Returns the weight and bias that each of the layer's nodes is to read, by the node's output."""
    layout = scheme.layout
    weight = layout.weight(layer.weight)
    rounded = scheme.weight(layer, weight, layout.bias(layer, layer.nodes[0]))
    stored = Rounded(*(part.movedim(0, layer.axis) for part in rounded))
    name = f"{layer.nodes[0].output[0]}.w"
    if layer.weight in scheme.int8:
        nodes.append(_dequantised(model, name, stored, np.int8, layer.axis))
    else:
        nodes += _multiplied_out(model, name, stored, np.int16 if layer.weight in scheme.wide else np.int8)

    operands = {}
    for node in layer.nodes:
        operands[node.output[0]] = [name, *node.input[2:]]
        if (bias := layout.bias(layer, node)) is not None:
            own = f"{node.output[0]}.b"
            operands[node.output[0]] = [name, own]
            if isinstance(corrected := scheme.bias(node, bias, weight, rounded), Rounded):
                nodes.append(_dequantised(model, own, corrected, np.int32, 0))
            else:
                add_constant(model, own, corrected.numpy())
    return operands


def _dequantised(model: ModelProto, name: str, rounded: Rounded, kind: type, axis: int) -> NodeProto:
    steps = rounded.steps.flatten().numpy()
    inputs = [
        add_constant(model, f"{name}.q", rounded.whole.numpy().astype(kind)),
        add_constant(model, f"{name}.s", steps),
    ]
    if kind is np.int8:
        inputs.append(add_constant(model, f"{name}.z", np.zeros_like(steps, kind)))
    return helper.make_node("DequantizeLinear", inputs, [name], axis=axis)


def _multiplied_out(model: ModelProto, name: str, rounded: Rounded, kind: type) -> list[NodeProto]:
    """A runtime folds these when it loads the file. A DequantizeLinear it would run for every image."""
    whole = add_constant(model, f"{name}.q", rounded.whole.numpy().astype(kind))
    steps = add_constant(model, f"{name}.s", rounded.steps.numpy())
    return [
        helper.make_node("Cast", [whole], [f"{name}.f"], to=TensorProto.FLOAT),
        helper.make_node("Mul", [f"{name}.f", steps], [name]),
    ]
