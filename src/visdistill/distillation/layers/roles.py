"""What a name stands for in one model: one of its signals, a role, or a module."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from visdistill.distillation.layers.layer import Layer, shrunk
from visdistill.distillation.layers.stages import NECK_NAMES, find_classifier, find_stages
from visdistill.distillation.layers.trace import Call, Trace
from visdistill.errors import UserError, suggest


class Found(NamedTuple):
    layers: list[Layer]
    fallback: str = ""
    """What stands in for a role that the model lacks."""


def find(trace: Trace, name: str) -> Found:
    """A signal comes before a role of the same name, and a role before a module; `.name` is the module."""
    if name.startswith("."):
        return Found([trace.layer(name[1:])])
    if signals := trace.named_signals(name):
        return Found(signals)
    if name in ROLES:
        return ROLES[name](trace)
    return Found([trace.layer(name, tuple(ROLES))])


def decoder_at_four_scales(trace: Trace) -> list[Layer]:
    """What stands in for the branches of an ASPP."""
    layer = find(trace, "decoder").layers[0]
    channels, height, width = layer.shape
    return [layer] + [
        replace(
            layer,
            name=f"{layer.name}@{pool}",
            shape=(channels, *shrunk((height, width), pool)),
            stride=(layer.stride or 1) * pool,
            pool=pool,
        )
        for pool in (2, 4, 8)
    ]


def _stage(index: int, trace: Trace) -> Found:
    stages = find_stages(trace)
    if index < 2 and stages[index] == stages[index + 1]:
        return Found(
            [stages[index]], f"the {trace.side} has under three stages, so {stages[index].name} serves twice"
        )
    return Found([stages[index]])


def _head(trace: Trace) -> Found:
    if "logits" not in trace.signals:
        raise UserError(
            f"The {trace.side}'s output holds no logits. Return a tensor, a tuple that starts with them or a "
            f"dict with the key 'logits' or 'out', or give the term `{trace.side}=` the name of what holds "
            f"them. {suggest('logits', trace.signals)}"
        )
    return Found([trace.signals["logits"]])


def _decoder(trace: Trace) -> Found:
    if classifier := find_classifier(trace):
        # The classifier's own input has been through dropout, and so is the second choice.
        for layer in (classifier.producer and classifier.producer.layer, classifier.input):
            if layer and layer.is_map:
                return Found([layer])
    return Found(find_stages(trace)[2:], f"the {trace.side} has no decoder, so its last stage stands in")


def _aspp(trace: Trace) -> Found:
    for parent in reversed([trace.root, *trace.calls]):
        by_input: dict[Call | None, list[Call]] = defaultdict(list)
        for call in parent.children:
            if not any("Adaptive" in type(part.module).__name__ for part in call.walk()):
                by_input[call.producer].append(call)
        for producer, branches in by_input.items():
            if producer and len({call.dilation for call in branches}) >= 3:
                layers = [call.layer for call in sorted(branches, key=lambda call: call.dilation)]
                return Found([layer for layer in layers if layer and layer.is_map])
    return Found(decoder_at_four_scales(trace), f"the {trace.side} has no ASPP")


def _pyramid(trace: Trace) -> Found:
    for call in trace.calls:
        maps = [layer for layer in call.items if layer.is_map]
        if call.path.rpartition(".")[2] in NECK_NAMES and len(maps) > 1:
            return Found(maps)
    return Found(find_stages(trace), f"the {trace.side} has no feature pyramid, so its three stages stand in")


ROLES: dict[str, Callable[[Trace], Found]] = {
    "shallow": partial(_stage, 0),
    "middle": partial(_stage, 1),
    "last": partial(_stage, 2),
    "aspp": _aspp,
    # Attention terms take the queries and keys of the block that ends here.
    "attention": partial(_stage, 2),
    "decoder": _decoder,
    "head": _head,
    "pyramid": _pyramid,
}
