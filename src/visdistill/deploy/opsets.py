"""Lowering a graph to an older operator set, for which ONNX's own converter lacks steps such as Resize's."""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto, defs, helper

from visdistill.deploy.graphs import add_constant, attribute, constant, pruned, replace_nodes
from visdistill.errors import UserError

_LAST = 2**31


def lower(model: ModelProto, opset: int) -> ModelProto:
    """The result must be checked: an attribute that the older operator lacks is taken to be idle."""
    replace_nodes(model, [part for node in model.graph.node for part in _lowered(model, node, opset)])
    next(entry for entry in model.opset_import if entry.domain == "").version = opset
    model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return pruned(model)


def _lowered(model: ModelProto, node: NodeProto, opset: int) -> Iterator[NodeProto]:
    kind, result = node.op_type, node.output[0]
    if defs.has(kind, opset):
        schema = defs.get_schema(kind, opset)
    elif kind == "HardSwish":
        yield helper.make_node("HardSigmoid", node.input, [f"{result}.gate"], alpha=1 / 6)
        yield helper.make_node("Mul", [*node.input, f"{result}.gate"], [result])
        return
    else:
        raise UserError(f"The model needs the operator {kind}, which opset {opset} lacks. Raise --opset.")

    if kind == "Shape" and "start" not in schema.attributes:
        limits = [
            add_constant(model, f"{result}.{name}", [attribute(node, name, default)])
            for name, default in (("start", 0), ("end", _LAST))
        ]
        yield helper.make_node("Shape", node.input, [f"{result}.whole"])
        yield helper.make_node("Slice", [f"{result}.whole", *limits], [result])
        return
    known = {one.name: attribute(node, one.name) for one in node.attribute if one.name in schema.attributes}
    inputs = list(node.input)
    if kind.startswith("Reduce") and "axes" in schema.attributes and len(inputs) == 2:
        axes = constant(model, inputs.pop())
        known["axes"] = None if axes is None else axes.tolist()
    yield helper.make_node(kind, inputs, node.output, node.name, **known)
