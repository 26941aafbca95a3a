"""Which input channel is which: picking bands, normalising them, and fitting pretrained filters to them."""

from collections.abc import Sequence

import torch
from torch import nn

from visdistill.errors import UserError
from visdistill.models.card import ModelCard

RGB = ["red", "green", "blue"]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_KNOWN = {*RGB, "nir", "grey"}


def pick_bands(wanted: Sequence[str], offered: Sequence[str]) -> list[int]:
    """For each band that a model wants, its position among those that the data offers."""
    if set(wanted) <= set(offered):
        return [offered.index(band) for band in wanted]
    if list(offered) == ["grey"] and set(wanted) == set(RGB):
        return [0, 0, 0]
    unnamed = _KNOWN.isdisjoint(wanted) or _KNOWN.isdisjoint(offered)
    if len(wanted) == len(offered) and unnamed and set(wanted).isdisjoint(offered):
        return list(range(len(wanted)))
    missing = [band for band in wanted if band not in offered]
    raise UserError(
        f"The model needs the bands {', '.join(wanted)}, but the images hold {', '.join(offered)}: "
        f"{', '.join(missing)} not found. Use images with these bands, or name the bands in the dataset YAML."
    )


def with_normalisation(card: ModelCard, mean: Sequence[float], std: Sequence[float]) -> ModelCard:
    """The card with pretrained weights' statistics (RGB, on a 0 to 1 scale) for its colour bands.

    Other bands keep the card's statistics, which are the data's. `create_model` puts the data's back for
    every band if the images are deeper than 8 bits.
    """

    def merged(own: list[float], pretrained: Sequence[float]) -> list[float]:
        colours = dict(zip(RGB, pretrained, strict=True)) if len(pretrained) == 3 else {}
        pairs = zip(card.bands, own, strict=True)
        return [255 * colours[band] if band in colours else value for band, value in pairs]

    return card.model_copy(update={"mean": merged(card.mean, mean), "std": merged(card.std, std)})


def spread_first_convolution(net: nn.Module, bands: Sequence[str]) -> None:
    """Makes a network that was built for red, green and blue take `bands`, in place.

    A colour keeps its filters, wherever it stands. Other bands share the filters of the colours that are
    absent, so a grey image gets the same response as before. If none is absent they start at zero: the
    network begins as the pretrained function and learns what they add.
    """
    others = [band for band in bands if band not in RGB]
    if list(bands) == RGB or len(others) == len(bands) == 3:  # the latter can only go by position
        return
    # Re-parameterised stems have several convolutions side by side.
    firsts = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3]
    if not firsts or any(first.groups != 1 for first in firsts):
        raise UserError(
            f"This network cannot be fitted to the bands {', '.join(bands)}: it does not start with a plain "
            "convolution. Choose another model."
        )
    absent = [index for index, colour in enumerate(RGB) if colour not in bands]
    for first in firsts:
        old = first.weight.detach()
        shared = old[:, absent].sum(1) / max(len(others), 1)
        filters = [old[:, RGB.index(band)] if band in RGB else shared for band in bands]
        first.weight = nn.Parameter(torch.stack(filters, dim=1), first.weight.requires_grad)
        first.in_channels = len(bands)
    for layer in net.modules():  # transformers checks images against the count that it was built with
        for holder in (layer, getattr(layer, "config", None)):
            if getattr(holder, "num_channels", None) == 3:
                holder.num_channels = len(bands)  # type: ignore[union-attr]
