"""A ResNet-50 that has already learned detection: the backbone of DETR (Carion et al., 2020)."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from visdistill.models.request import downloading

COCO_RESNET = "resnet50_coco"
_HOME = "facebook/detr-resnet-50"
_PREFIX = "model.backbone.conv_encoder.model."


def load_coco_weights(resnet: nn.Module) -> None:
    with downloading(_HOME):
        state = load_file(hf_hub_download(_HOME, "model.safetensors"))
    resnet.load_state_dict(
        {key.removeprefix(_PREFIX): value for key, value in state.items() if key.startswith(_PREFIX)}
    )
