"""Folding batch norm into the convolution before it, for a teacher or for inference."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from visdistill.models.model import Model
from visdistill.models.packing import pack_weights

# By the class that defines `forward`: a subclass with its own may compute anything.
_CONVOLUTIONS = {"Conv2d.forward", "Conv2dSame.forward"}
_NORMS = {
    "_BatchNorm.forward",
    "BatchNormAct2d.forward",
    "FrozenBatchNorm2d.forward",
    "DetrFrozenBatchNorm2d.forward",
}
_TOLERANCE = 1e-3


def fold_batch_norm(model: Model, keep: Collection[str] = (), example: Tensor | None = None) -> Model:
    """A frozen copy in eval mode that computes the same with fewer passes over memory.

    Every module path stays valid, and those in `keep` give the same values as before. `example` holds raw
    pixels B×C×H×W; one is made up if none is given.
    """
    folded = _folded(model, keep, _made_up_image(model) if example is None else example)
    if folded is None:
        folded = _frozen_copy(model)
    if folded.channels_last:
        pack_weights(folded.net)
    return folded


@torch.no_grad()
def _folded(model: Model, keep: Collection[str], example: Tensor) -> Model | None:
    """`None` unless it is seen to give the same answer."""
    folded = _frozen_copy(model)
    folded.autocast_dtype = None
    try:
        pairs, expected = _trace(folded, keep, example)
        for convolution, norm in pairs:
            _fold(folded.net, convolution, norm)
        actual = folded.signals(example)
    except Exception:  # A user's network may take only one size of image, or read its norms' attributes.
        return None
    folded.autocast_dtype = model.autocast_dtype
    same = all(_close(actual[name], value) for name, value in expected.items() if value.is_floating_point())
    return folded if same else None


def _frozen_copy(model: Model) -> Model:
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    for layer in frozen.modules():  # Weights that were packed before would hide the folding.
        vars(layer).pop("_conv_forward", None)
    return frozen


def _made_up_image(model: Model) -> Tensor:
    size = [min(side, 128) for side in model.card.input_size]
    noise = torch.randn(1, len(model.incoming_bands), *size, generator=torch.Generator().manual_seed(0))
    return noise.to(model.mean.device) * model.std.mean() + model.mean.mean()


def _close(actual: Tensor, expected: Tensor) -> bool:
    # CUDA convolutions round to TF32 by default.
    tolerance = _TOLERANCE * (20 if actual.is_cuda else 1)
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


class _Readers(TorchFunctionMode):
    """Follows the output of each convolution to whatever reads it."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[int, tuple[str, Tensor]] = {}  # holding the tensor keeps its id from being reused
        self.readers: dict[str, set[str | None]] = {}
        self.calls: Counter[str] = Counter()
        self.norm: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            self.read((args, kwargs))
        return result

    def read(self, values: Any) -> None:
        for value in tree_leaves(values):
            if id(value) in self.outputs:
                self.readers[self.outputs[id(value)][0]].add(self.norm)

    def watch(self, path: str, layer: nn.Module, kept: bool, hooks: ExitStack) -> None:
        kind = type(layer).forward.__qualname__

        def before(*_: Any) -> None:
            self.calls[path] += 1
            if kind in _NORMS and getattr(layer, "running_var", None) is not None:
                self.norm = path

        def after(_: nn.Module, __: Any, output: Any) -> None:
            if self.norm == path:
                self.norm = None
            if (
                kind in _CONVOLUTIONS and "weight" in layer._parameters
            ):  # not one that is recomputed each pass
                self.outputs[id(output)] = path, output
                self.readers.setdefault(path, set())
            if kept:
                self.read(output)

        hooks.enter_context(layer.register_forward_pre_hook(before))
        hooks.enter_context(layer.register_forward_hook(after))


def _trace(
    model: Model, keep: Collection[str], example: Tensor
) -> tuple[list[tuple[str, str]], dict[str, Tensor]]:
    """The convolutions that run once and feed nothing but a batch norm that runs once; and the signals."""
    flow = _Readers()
    with ExitStack() as hooks:
        for path, layer in model.net.named_modules():
            flow.watch(path, layer, path in keep, hooks)
        with flow:
            signals = model.signals(example)
    flow.read(signals)
    pairs = [
        (convolution, norm)
        for convolution, readers in flow.readers.items()
        for norm in readers
        if norm and len(readers) == flow.calls[convolution] == flow.calls[norm] == 1
    ]
    return pairs, signals


def _fold(net: Any, convolution_path: str, norm_path: str) -> None:
    convolution, norm = net.get_submodule(convolution_path), net.get_submodule(norm_path)
    scale = (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = -norm.running_mean if convolution.bias is None else convolution.bias - norm.running_mean
    bias = bias * scale if norm.bias is None else bias * scale + norm.bias
    convolution.weight = nn.Parameter(convolution.weight * scale.view(-1, 1, 1, 1), requires_grad=False)
    convolution.bias = nn.Parameter(bias, requires_grad=False)
    # timm's norms hold their activation, which stays under its own path.
    rest = nn.Sequential(OrderedDict(norm.named_children())) if any(norm.children()) else nn.Identity()
    for path, layer in list(net.named_modules(remove_duplicate=False)):
        if layer is norm:
            net.set_submodule(path, rest.eval())
