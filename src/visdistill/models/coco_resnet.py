"""A ResNet-50 that has already learned detection: the backbone of DETR (Carion et al., 2020)."""

from torch import nn

from visdistill.models.request import published_weights

COCO_RESNET = "resnet50_coco"
_HOME = "facebook/detr-resnet-50"
_PREFIX = "model.backbone.conv_encoder.model."


def load_coco_weights(resnet: nn.Module) -> None:
    state = published_weights(_HOME)
    resnet.load_state_dict(
        {key.removeprefix(_PREFIX): value for key, value in state.items() if key.startswith(_PREFIX)}
    )
