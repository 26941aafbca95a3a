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


def with_normalisation(
    card: ModelCard, mean: Sequence[float], std: Sequence[float], eight_bit: bool = True
) -> ModelCard:
    """The card with pretrained weights' statistics (RGB, on a 0 to 1 scale) for its 8-bit colour bands.

    Other bands and depths keep the card's statistics, which are the data's.
    """

    def merged(own: list[float], pretrained: Sequence[float]) -> list[float]:
        by_band = dict(zip(RGB, pretrained, strict=True)) if eight_bit and len(pretrained) == 3 else {}
        return [
            255 * by_band[band] if band in by_band else value
            for band, value in zip(card.bands, own, strict=True)
        ]

    spread = [value if value > 0 else 1.0 for value in merged(card.std, std)]  # a band may be constant
    return card.model_copy(update={"mean": merged(card.mean, mean), "std": spread})


def spread_first_convolution(net: nn.Module, bands: Sequence[str], source: Sequence[str] = RGB) -> None:
    """Makes a network that was built for the `source` bands take `bands`, in place.

    A band that both have keeps its filters, wherever it stands. New bands share the filters of the bands
    that are gone, so a grey image gets the same response as before. If none is gone they start at zero:
    the network begins as the pretrained function and learns what they add.
    """
    if list(bands) == list(source):
        return
    convolutions = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d))
    first = next((layer for layer in convolutions if layer.in_channels == len(source)), None)
    if first is None or first.groups != 1:
        raise UserError(
            f"This network cannot be fitted to the bands {', '.join(bands)}: it does not start with a plain "
            "convolution. Choose another model."
        )
    old = first.weight.detach()
    new = [band for band in bands if band not in source]
    if len(new) == len(bands) == len(source):
        return  # nothing to go by but position
    gone = [index for index, band in enumerate(source) if band not in bands]
    shared = old[:, gone].sum(1) / max(len(new), 1)
    filters = [old[:, source.index(band)] if band in source else shared for band in bands]
    first.weight = nn.Parameter(torch.stack(filters, dim=1))
    first.in_channels = len(bands)
    for layer in net.modules():  # transformers' embeddings check the count that they were built with
        if type(layer).__name__.endswith("Embeddings") and hasattr(layer, "num_channels"):
            layer.num_channels = len(bands)  # type: ignore[assignment]
