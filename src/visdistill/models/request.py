"""What every builder of a model is given."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from visdistill.errors import UserError
from visdistill.models.card import ModelCard
from visdistill.models.hub import hub_or_cache, impatient


@dataclass(frozen=True)
class Request:
    card: ModelCard
    """A draft, or a saved card, whose options then win over today's defaults."""
    pretrained: bool = False
    keep_head: bool = False
    checkpoint: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that will be loaded, for builders that can make several variants of a network."""

    def describe(self, architecture: str, options: dict[str, Any], **changes: Any) -> ModelCard:
        if "classes" in changes:
            changes["class_ids"] = list(range(len(changes["classes"])))
        return self.card.model_copy(update={"architecture": architecture, "options": options, **changes})


@contextmanager
def downloading(name: str, needed: bool = True, hint: str = "") -> Iterator[None]:
    """Around a library call that fetches pretrained weights. Each library fails in its own way."""
    # timm warns of the classifier's keys whenever an encoder leaves them out.
    chatter = logging.getLogger("timm.models._builder")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    connection = impatient if name.startswith("torchvision:") else hub_or_cache
    try:
        with connection() if needed else nullcontext():
            yield
    except Exception as error:
        if not needed or isinstance(error, UserError):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"Could not get the pretrained model {name!r}: {cause}\nCheck the name and the network, or "
            "give --weights (--teacher-weights, --student-weights) a checkpoint file, or `none` for random "
            "weights." + hint
        ) from error
    finally:
        chatter.setLevel(level)


def published_weights(home: str) -> dict[str, Tensor]:
    """The tensors of a model on the Hugging Face hub, without the library that it was saved with."""
    with downloading(home):
        return load_file(hf_hub_download(home, "model.safetensors"))
