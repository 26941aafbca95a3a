"""Finds the parts of a traced model: its encoder's stages and its classifier."""

from itertools import groupby, pairwise
from typing import NamedTuple

from torch import nn

from visdistill.distillation.layers.layer import Layer
from visdistill.distillation.layers.trace import Call, Trace
from visdistill.errors import UserError

NECK_NAMES = {"fpn", "neck"}
_ENCODER_NAMES = ("backbone", "encoder", "body")


class _Unit(NamedTuple):
    level: int
    """Stride times dilation: the stride that the stage would have, had it not been dilated."""
    call: Call
    layer: Layer


def find_stages(trace: Trace) -> list[Layer]:
    """Three maps: the ends of the last three stages or, with fewer strides as in a ViT, of each third."""
    ends = list({unit.level: unit.layer for unit in _units(trace, split_stacks=False)}.values())
    if len(ends) >= 3:
        return ends[-3:]
    if not ends:
        raise UserError(
            f"The {trace.side} has no feature maps from which to take stages. Name its layers by path; "
            "`visdistill layers` lists them."
        )
    units = _units(trace, split_stacks=True)
    runs = [list(run) for _, run in groupby(units, key=lambda unit: type(unit.call.module))]
    longest = max(runs, key=len)
    blocks = longest if len(longest) > 1 else units
    shallow, middle = (blocks[max(1, round(len(blocks) * third / 3)) - 1].layer for third in (1, 2))
    return [shallow, middle, ends[-1]]


def find_classifier(trace: Trace) -> Call | None:
    """The last convolution or linear layer that gives a segmenter's logits, auxiliary heads aside."""
    logits = trace.signals.get("logits")
    if logits and logits.is_map:
        for call in reversed(trace.calls):
            if (
                call.input
                and call.layer
                and call.layer.shape[0] == logits.shape[0]
                and "aux" not in call.path
            ):
                return call
    return None


def _encoder_prefix(trace: Trace) -> str:
    """What the encoder's module paths start with; empty if the encoder is not a module of its own."""
    parents = {tuple(call.path.split(".")[:-1]) for call in trace.calls}
    prefix: tuple[str, ...] = ()
    for name in _ENCODER_NAMES:
        # An encoder lies near the root, and only its own children can narrow it down.
        depths = [len(prefix) + 1] if prefix else [1, 2]
        heads = {path[:depth] for path in parents for depth in depths if path[: len(prefix)] == prefix}
        prefix = min((head for head in sorted(heads) if head[-1:] == (name,)), key=len, default=prefix)
    return "".join(f"{part}." for part in prefix)


def _units(trace: Trace, split_stacks: bool) -> list[_Unit]:
    """The encoder as a chain of the largest modules that span one stage at most."""
    prefix, classifier = _encoder_prefix(trace), find_classifier(trace)
    units: list[_Unit] = []
    stride = dilation = 1
    pending = trace.root.children[::-1]
    while pending:
        call = pending.pop()
        layer, inside = call.layer, call.path.startswith(prefix)
        if NECK_NAMES & set(call.path.split(".")):
            continue
        if not layer or not layer.stride or not inside:
            if layer and layer.stride and not units and not call.children:
                stride = layer.stride  # A patch embedding outside the encoder.
            pending += call.children[::-1]
            continue
        level = layer.stride * max(dilation, call.dilation)
        spans_stages = not 1 <= level / (stride * dilation) <= 2.5 or _comes_back_up(call, layer.stride)
        if call.children and (
            spans_stages
            or any(part is classifier for part in call.walk())
            or (split_stacks and _has_stack(call))
        ):
            pending += call.children[::-1]
            continue
        pools = "Adaptive" in type(call.module).__name__
        if units and (pools or layer.stride < stride or call is classifier):
            break
        stride, dilation = layer.stride, max(dilation, call.dilation)
        units.append(_Unit(level, call, layer))
    return units


def _comes_back_up(call: Call, stride: int) -> bool:
    """Whether the module works at a coarser stride on the way, as a whole U-Net does."""
    if any(isinstance(part.module, nn.Linear) for part in call.walk()):
        return False  # SegFormer's blocks shrink only their keys.
    maps = [part.layer for part in call.walk() if isinstance(part.module, nn.Conv2d) and part.layer]
    return any(min(layer.shape[1:]) > 1 and (layer.stride or 1) > stride for layer in maps)


def _has_stack(call: Call) -> bool:
    """Whether the module holds a run of like blocks."""
    return any(
        first.children and type(first.module) is type(second.module)
        for part in call.walk()
        for first, second in pairwise(part.children)
    )
