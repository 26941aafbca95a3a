"""One tensor of a forward pass: where it comes from, and how it becomes a B×C×H×W map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.nn import functional as F

from visdistill.structures import Signals, Size


@dataclass(frozen=True)
class Layer:
    name: str
    """Its key among the signals."""
    shape: tuple[int, ...]
    """On the traced example, without the batch axis: C×H×W for a map."""
    stride: int | None = None
    """Input pixels per cell of a map."""
    source: str = ""
    """The module's path, or the name of the model's own signal."""
    origin: Literal["signal", "output", "input"] = "signal"
    call: int = 0
    """Which of the module's calls in one pass."""
    item: int | None = None
    """Which tensor of the module's output, if not the main one."""
    layout: Literal["plain", "channels_last", "tokens"] = "plain"
    grid: tuple[str, int] | None = None
    """For tokens: the convolution that last fixed their grid, and the factor by which it has shrunk since."""
    channels: tuple[int, int] | None = None
    """The range that holds queries or keys."""
    pool: int = 1

    @property
    def is_map(self) -> bool:
        return len(self.shape) == 3

    def arrange(self, value: Tensor, grids: Mapping[str, Size]) -> Tensor:
        """The raw tensor as B×C×H×W, if it is a map. `grids` are this pass's convolution output sizes."""
        if self.grid:
            convolution, factor = self.grid
            height, width = shrunk(grids[convolution], factor)
            # Class and register tokens come first.
            value = value[:, -height * width :].unflatten(1, (height, width))
        if self.layout != "plain":
            value = value.permute(0, 3, 1, 2)
        if self.channels:
            value = value[:, slice(*self.channels)]
        if self.pool > 1:
            value = F.adaptive_avg_pool2d(value, shrunk((value.shape[2], value.shape[3]), self.pool))
        return value

    def __str__(self) -> str:
        stride = f", stride {self.stride}" if self.stride else ""
        return f"{self.name} ({'×'.join(map(str, self.shape))}{stride})"


def shrunk(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors of a nested output, under dotted names such as `hidden_states.2`."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        keyed = value._asdict() if hasattr(value, "_asdict") else value
        for key, part in keyed.items() if isinstance(keyed, Mapping) else enumerate(keyed):
            yield from named_tensors(part, f"{name}.{key}" if name else str(key))


def pick_tensor(value: Any, item: int | None = None) -> Tensor | None:
    """What a module's output stands for: the deepest of a list of maps, or else its first tensor."""
    tensors = [tensor for _, tensor in named_tensors(value)]
    if item is None:
        item = -1 if all(tensor.ndim == 4 for tensor in tensors) else 0
    return tensors[item] if tensors else None


def as_signals(output: Any) -> Signals:
    """A bare module's output by name.

    `logits` is a lone tensor, a tuple's first, or a mapping's `logits` or `out`. A tuple's other tensors are
    `output.1`, `output.2` and so on; a mapping's keep their keys.
    """
    keyed = isinstance(output, Mapping) or hasattr(output, "_asdict")
    signals = dict(named_tensors(output, "" if keyed else "output"))
    if signals and "logits" not in signals:
        main = next(iter(signals)) if len(signals) == 1 or not isinstance(output, Mapping) else "out"
        if main in signals:
            signals["logits"] = signals[main] if keyed else signals.pop(main)
    return signals
