"""DINOv2-Small (Oquab et al., 2023): timm's network, with the weights that its authors publish."""

import re
from typing import Any

import timm
import torch
from torch import Tensor

from visdistill.models.request import published_weights

PATCH = 14
_HOME = "facebook/dinov2-small"
_TIMM_NAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}


def create_dinov2(pretrained: bool) -> Any:
    net = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True)
    if pretrained:
        net.load_state_dict(_as_timm(published_weights(_HOME)))
    return net


def _as_timm(published: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for key, value in published.items():
        if ".query." in key:
            value = torch.cat([published[key.replace("query", part)] for part in ("query", "key", "value")])
        elif re.search(r"\.key\.|\.value\.|mask_token", key):
            continue
        for theirs, ours in _TIMM_NAMES.items():
            key = re.sub(theirs, ours, key)
        state[key] = value
    return state
