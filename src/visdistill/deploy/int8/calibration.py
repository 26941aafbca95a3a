"""Watching real images pass through the fp32 graph, to choose each tensor's range."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from visdistill.console import track
from visdistill.deploy.graphs import Probe
from visdistill.deploy.int8.layout import Layout
from visdistill.deploy.int8.rounding import INT8, Grid, round_weight, through

_BINS = 512
_PARTS = torch.logspace(0, -2, 48)
"""Of the widest range seen: the ends that are tried."""
_FLAT_BEYOND = {"HardSwish": (-3, torch.inf), "HardSigmoid": (-3, 3), "Sigmoid": (-10, 10)}
"""A tensor that only such a curve reads needs no range where the curve is flat."""


class View(NamedTuple):
    """An image as the graph takes it."""

    pixels: Tensor
    """1×C×H×W."""
    valid: Tensor | None
    """False at nodata, on any grid that covers the image."""

    def real(self, maps: Tensor) -> Tensor:
        """B×C×h×w to B×C×n, without the cells of nodata."""
        if self.valid is None:
            return maps.flatten(2)
        share = F.adaptive_avg_pool2d(self.valid[None].float(), (maps.shape[2], maps.shape[3]))[0]
        return maps[:, :, share >= share.max() / 2]


@dataclass(frozen=True)
class Calibration:
    grids: dict[str, Grid]
    """By tensor."""
    means: dict[str, Tensor]
    """The mean of each channel that a layer reads, by tensor."""
    likeness: dict[str, float]
    """The correlation of neighbouring cells in each map that a convolution reads, by tensor."""
    fragility: dict[str, float]
    """By layer: the share of its output's power that storing its weights in 8 bits would add."""
    uses: dict[str, int]
    """By layer: how often each of its weights is multiplied for one image."""


class _Histogram(NamedTuple):
    """One image's values of one tensor."""

    counts: Tensor
    low: float
    high: float

    def errors(self, lows: Tensor, highs: Tensor) -> Tensor:
        """L×H: the root of the squared error of rounding and clipping, for L and H ends of a range."""
        edges = torch.linspace(self.low, self.high, _BINS + 1)
        centres, shares = (edges[:-1] + edges[1:]) / 2, self.counts / self.counts.sum()
        below = (lows[:, None] - centres).clamp(min=0).square() @ shares
        above = (centres - highs[:, None]).clamp(min=0).square() @ shares
        # Zero is on every grid, so the many zeros after a ReLU are not rounded.
        rounded = shares[(edges[:-1] > 0) | (edges[1:] < 0)].sum()
        return (below[:, None] + above + rounded * ((highs - lows[:, None]) / 255).square() / 12).sqrt()


def calibrate(layout: Layout, views: Sequence[View]) -> Calibration:
    tensors = layout.quantised(layout.layers)
    nodes = [node for layer in layout.layers.values() for node in layer.nodes]
    channel_axes = {node.input[0]: 1 if node.op_type == "Conv" else -1 for node in nodes}
    histograms: dict[str, list[_Histogram]] = {layout.origin(name): [] for name in tensors}
    means: dict[str, list[Tensor]] = defaultdict(list)
    squares: dict[str, list[Tensor]] = defaultdict(list)
    likeness: dict[str, list[float]] = defaultdict(list)
    kernels = {node.input[0] for node in nodes if layout.constants[node.input[1]].shape[2:].numel() > 1}
    probe = Probe(layout.model, [*tensors, *histograms, *map(layout.result, nodes)])
    for view in track(views, "Calibrating", len(views)):
        found = probe(view.pixels)
        for name in histograms | channel_axes:
            is_map = found[name].ndim == 4 and channel_axes.get(name, 1) == 1
            values = view.real(found[name]) if is_map else found[name]
            if name in channel_axes:
                channels = values.movedim(channel_axes[name], 0).flatten(1)
                means[name].append(channels.mean(1))
                squares[name].append(channels.norm(dim=1).square() / channels.shape[1])
            if name in kernels and is_map:
                likeness[name].append(_neighbours_correlation(values))
            if name in histograms:
                reader = layout.only_reader(name)
                if reader and reader.op_type in _FLAT_BEYOND:
                    values = values.clamp(*_FLAT_BEYOND[reader.op_type])
                low, high = map(float, values.aminmax())
                histograms[name].append(_Histogram(values.histc(_BINS, low, high), low, high))
    grids = {name: _best_grid(seen) for name, seen in histograms.items()}
    return Calibration(
        {name: grids[layout.origin(name)] for name in tensors},
        {name: torch.stack(seen).mean(0) for name, seen in means.items()},
        {name: round(fmean(seen), 2) for name, seen in likeness.items()},
        {
            weight: _fragility(layout.weight(weight), torch.stack(squares[layer.nodes[0].input[0]]).mean(0))
            for weight, layer in layout.layers.items()
        },
        {
            weight: sum(found[layout.result(node)].numel() for node in layer.nodes)
            // len(layout.weight(weight))
            for weight, layer in layout.layers.items()
        },
    )


def _fragility(weight: Tensor, input_squares: Tensor) -> float:
    error = round_weight(weight, INT8, 0).values - weight
    noise, signal = (through(part.square(), input_squares).sum() for part in (error, weight))
    return float((noise / signal).nan_to_num())


def _neighbours_correlation(values: Tensor) -> float:
    """Of B×C×n values in reading order. Channels count by their variance, as they do in a layer's error."""
    centred = values - values.mean(2, keepdim=True)
    return float(((centred[..., 1:] * centred[..., :-1]).sum() / centred.square().sum()).nan_to_num())


def _best_grid(histograms: list[_Histogram]) -> Grid:
    """The range with the least error for the average image.

    MobileNets answer a rare image with values many times their usual. Squared errors summed over images would
    give that one image the range.
    """
    lows = min(0, *(seen.low for seen in histograms)) * _PARTS
    highs = max(0, *(seen.high for seen in histograms)) * _PARTS
    errors = torch.stack([seen.errors(lows, highs) for seen in histograms]).sum(0)
    row, column = divmod(int(errors.argmin()), len(_PARTS))
    return Grid.spanning(float(lows[row]), float(highs[column]))
