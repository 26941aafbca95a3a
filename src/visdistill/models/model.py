"""A plain network together with the preprocessing that its card describes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from visdistill.errors import UserError
from visdistill.models.bands import pick_bands
from visdistill.models.batch_norm import recompute_blocks, tolerating_single_values
from visdistill.models.card import ModelCard
from visdistill.models.outputs import class_layers, run_to_logits
from visdistill.models.resizing import nearest_multiple, resize
from visdistill.structures import Signals, Size, Wrapper


class Model(Wrapper):
    """Takes raw pixel values, uint8 or float, and applies its own bands, input size and normalisation."""

    mean: Tensor
    std: Tensor
    picked: Tensor | None

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net = net
        self.trained = False
        """Whether the head has already learned `card.classes`."""
        self.pretrained = True
        """False if the encoder starts from random weights."""
        self.autocast_dtype: torch.dtype | None = None
        for name in ("mean", "std", "picked"):
            self.register_buffer(name, torch.empty(0), persistent=False)
        self.card = card

    @property
    def card(self) -> ModelCard:
        return self._card

    @card.setter
    def card(self, card: ModelCard) -> None:
        self._card = card
        self.mean = self.mean.new_tensor(card.mean).view(1, -1, 1, 1)
        self.std = self.std.new_tensor([value or 1.0 for value in card.std]).view(
            1, -1, 1, 1
        )  # 0 if constant
        self.read_from(card.bands)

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
                f"The model takes B×C×H×W images with the bands {', '.join(self.incoming_bands)}, but got "
                f"the shape {tuple(images.shape)}. Put channels first, or name their bands with `read_from`."
            )
        if self.picked is not None:
            images = images.index_select(1, self.picked)
        # Changing the layout first is cheapest, while a pixel may still be one byte.
        images = images.contiguous(memory_format=torch.channels_last).to(self.mean.dtype)
        images = resize(images, self._working_size(images.shape[2], images.shape[3]))
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return ((images - self.mean) / self.std).contiguous(memory_format=layout)

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    @property
    def channels_last(self) -> bool:
        """False for a user's network that calls `view` in a way that the faster layout forbids."""
        return self.card.options.get("channels_last", True)

    def _working_size(self, height: int, width: int) -> Size:
        if self.card.task != "segmentation":
            return self.card.input_size
        # Stretched and not padded, so that every map covers exactly the image.
        return nearest_multiple((height, width), self.card.options.get("size_multiple", 1))

    def autocast(self) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self.mean.device.type, self.autocast_dtype)

    def signals(self, images: Tensor) -> Signals:
        """Raw pixels B×C×H×W to float32 `logits`, B×K or B×K×h×w at the head's stride, and maybe `aux`."""
        prepared = self.prepare(images)
        alone = self.net.training and len(images) == 1
        with self.autocast(), tolerating_single_values(self.net) if alone else nullcontext():
            signals = run_to_logits(self.net, prepared)
        return {name: self._every_class(value.float()) for name, value in signals.items()}

    def _every_class(self, logits: Tensor) -> Tensor:
        """A binary network's one sigmoid logit z is the softmax pair (0, z)."""
        if logits.shape[1] == 1 and len(self.card.classes) == 2:
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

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
            return self.as_batch(pil_to_tensor(images))
        return (images[None] if images.ndim == 3 else images).to(self.mean.device)

    def encoder(self) -> nn.Module | None:
        """The part of `net` that turns images into features, if it is a module of its own."""
        parts = dict(self.net.named_children())
        names = ("encoder", "backbone", getattr(self.net, "base_model_prefix", None))
        return next((parts[name] for name in names if name in parts), None)

    def encoder_parameters(self) -> list[nn.Parameter]:
        """The part that pretrained weights fill, which wants a lower learning rate than a new head."""
        if not self.pretrained:
            return []
        if (encoder := self.encoder()) is not None:
            return [weight for weight in encoder.parameters() if weight.requires_grad]
        head = tuple(f"{path}." for path in class_layers(self.net, len(self.card.classes)))
        return [weight for name, weight in self.net.named_parameters() if not name.startswith(head)]

    def set_activation_checkpointing(self) -> None:
        """Saves memory by computing the encoder's activations again in the backward pass."""
        encoder = self.encoder()
        recompute_blocks(self.net if encoder is None else encoder)
