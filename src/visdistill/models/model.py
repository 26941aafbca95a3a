"""A plain network together with the preprocessing that its card describes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from visdistill.errors import UserError
from visdistill.models.bands import pick_bands
from visdistill.models.batch_norm import recompute_blocks, tolerating_single_values
from visdistill.models.card import ModelCard
from visdistill.models.outputs import run_to_logits
from visdistill.structures import Signals, Size, Wrapper


class Model(Wrapper):
    """Takes raw pixel values, uint8 or float, and applies its own bands, input size and normalisation."""

    mean: Tensor
    std: Tensor
    picked: Tensor | None

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net = net
        self.card = card
        self.trained = False
        """Whether the head has already learned `card.classes`."""
        self.autocast_dtype: torch.dtype | None = None
        self.incoming_bands = list(card.bands)
        for name, values in {"mean": card.mean, "std": card.std}.items():
            self.register_buffer(name, torch.tensor(values).float().view(1, -1, 1, 1), persistent=False)
        self.register_buffer("picked", None, persistent=False)

    def read_from(self, bands: list[str]) -> None:
        """Names the bands that batches will hold, from which the model picks its own."""
        positions = pick_bands(self.card.bands, bands)
        self.incoming_bands = list(bands)
        as_they_come = positions == list(range(len(bands)))
        self.picked = None if as_they_come else torch.tensor(positions, device=self.mean.device)

    def prepare(self, images: Tensor) -> Tensor:
        """Raw pixels B×C×H×W to what `net` takes."""
        if images.ndim != 4 or images.shape[1] != len(self.incoming_bands):
            raise UserError(
                f"The model takes B×C×H×W images with the bands {', '.join(self.incoming_bands)}, but got the "
                f"shape {tuple(images.shape)}. Put channels first, or name their bands with `read_from`."
            )
        if self.picked is not None:
            images = images.index_select(1, self.picked)
        # Changing the layout first is cheapest, while a pixel may still be one byte.
        images = images.contiguous(memory_format=torch.channels_last).to(self.mean.dtype)
        images = resize(images, self._working_size(images.shape[2], images.shape[3]))
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def _working_size(self, height: int, width: int) -> Size:
        if self.card.task != "segmentation":
            return self.card.input_size
        # Stretched and not padded, so that every map covers exactly the image.
        step = self.card.options.get("size_multiple", 1)
        rows, columns = (torch.sym_max((side + step // 2) // step, 1) for side in (height, width))
        return rows * step, columns * step

    def autocast(self) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self.mean.device.type, self.autocast_dtype)

    def signals(self, images: Tensor) -> Signals:
        """Raw pixels B×C×H×W to float32 `logits`, B×K or B×K×h×w at the head's own stride, and maybe `aux`."""
        prepared = self.prepare(images)
        alone = self.net.training and len(images) == 1
        with self.autocast(), tolerating_single_values(self.net) if alone else nullcontext():
            signals = run_to_logits(self.net, prepared)
        return {name: value.float() for name, value in signals.items()}

    def forward(self, images: Tensor | Image.Image) -> Any:
        """Raw pixels B×C×H×W to B×K logits, or B×K×H×W for a segmenter. One image is a batch of one."""
        images = self.as_batch(images)
        logits = self.signals(images)["logits"]
        return resize(logits, (images.shape[2], images.shape[3])) if logits.ndim == 4 else logits

    def as_batch(self, images: Tensor | Image.Image) -> Tensor:
        """A batch, one C×H×W tensor or a PIL image as B×C×H×W on the model's device."""
        if isinstance(images, Image.Image):
            from torchvision.transforms.functional import pil_to_tensor

            if mode := {3: "RGB", 1: "F"}.get(len(self.incoming_bands)):
                images = images.convert(mode)
            images = pil_to_tensor(images)
        return (images[None] if images.ndim == 3 else images).to(self.mean.device)

    def encoder(self) -> nn.Module | None:
        """The part of `net` that turns images into features, if it is a module of its own."""
        parts = dict(self.net.named_children())
        names = ("encoder", "backbone", getattr(self.net, "base_model_prefix", None))
        return next((parts[name] for name in names if name in parts), None)

    def encoder_parameters(self) -> list[nn.Parameter]:
        """The part that pretrained weights fill, which wants a lower learning rate than a new head."""
        if (encoder := self.encoder()) is not None:
            return list(encoder.parameters())
        if not (last_layers := tuple(f"{path}." for path in self.card.options.get("class_layers", ()))):
            return []
        return [weight for name, weight in self.net.named_parameters() if not name.startswith(last_layers)]

    def set_activation_checkpointing(self) -> None:
        """Saves memory by computing the encoder's activations again in the backward pass."""
        encoder = self.encoder()
        recompute_blocks(self.net if encoder is None else encoder)


def resize(maps: Tensor, size: Size) -> Tensor:
    """Bilinear, and skipped when the size is right. An exported graph keeps it, as its sizes may change."""
    if not torch.compiler.is_exporting() and tuple(maps.shape[2:]) == tuple(size):
        return maps
    return F.interpolate(maps, size=size, mode="bilinear", align_corners=False)
