"""Light FCOS, RetinaNet and Faster R-CNN networks from torchvision's parts, on any encoder."""

import math
from collections.abc import Callable
from functools import partial

from pydantic import BaseModel
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet, faster_rcnn, fcos, retinanet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from visdistill.models.encoders import Encoder
from visdistill.structures import Size

_FIRST_SCORE = 0.01


class Layout(BaseModel):
    """The neck and head. They depend on the input size alone, so a student's can start from its teacher's."""

    width: int = 64
    extra_levels: bool = False
    """Whether strides 64 and 128 join the encoder's 8, 16 and 32."""
    tower_depth: int = 2
    channels_per_group: int = 8
    anchor_cells: float = 5.0
    """The side of a level's anchors, or of its first guesses, in cells."""
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    proposals: int = 100
    region_width: int = 256
    nms_iou: float = 0.6

    @classmethod
    def suiting(cls, size: Size) -> "Layout":
        return cls(width=96, extra_levels=True, proposals=300) if min(size) >= 512 else cls()

    def norm(self) -> Callable[[int], nn.Module]:
        # One tower serves all levels, whose statistics differ: batch norm would average them.
        return partial(nn.GroupNorm, self.width // self.channels_per_group)

    def anchors(self, strides: list[int]) -> AnchorGenerator:
        sizes = tuple((self.anchor_cells * stride,) for stride in strides)
        return AnchorGenerator(sizes, (self.aspect_ratios,) * len(strides))


class PyramidBackbone(nn.Module):
    """An encoder, and a feature pyramid on its maps from stride 8."""

    def __init__(self, body: Encoder, layout: Layout) -> None:
        super().__init__()
        self.body = body
        channels, strides = body.channels[1:], body.strides[1:]
        self.out_channels = layout.width
        self.strides = [*strides, 2 * strides[-1], 4 * strides[-1]] if layout.extra_levels else strides
        extra = LastLevelP6P7(layout.width, layout.width) if layout.extra_levels else None
        self.fpn = FeaturePyramidNetwork(channels, layout.width, extra, nn.BatchNorm2d)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body(images)[1:]
        return self.fpn({str(index): level for index, level in enumerate(maps)})


def _fcos(backbone: PyramidBackbone, classes: int, layout: Layout) -> FCOS:
    head = fcos.FCOSHead(layout.width, 1, classes, num_convs=0)
    tower = {"num_convs": layout.tower_depth, "norm_layer": layout.norm()}
    # The score is the root of class times centre-ness, and centre-ness starts at one half.
    prior = 2 * _FIRST_SCORE**2
    head.classification_head = fcos.FCOSClassificationHead(
        layout.width, 1, classes, prior_probability=prior, **tower
    )
    head.regression_head = fcos.FCOSRegressionHead(layout.width, 1, **tower)
    # The distances pass a ReLU: from a bias of 0, half of them would start with no gradient.
    nn.init.constant_(head.regression_head.bbox_reg.bias, layout.anchor_cells / 2)
    points = AnchorGenerator(tuple((stride,) for stride in backbone.strides), (1.0,))
    return FCOS(backbone, classes, anchor_generator=points, head=head, nms_thresh=layout.nms_iou)


def _retinanet(backbone: PyramidBackbone, classes: int, layout: Layout) -> RetinaNet:
    head = retinanet.RetinaNetHead(layout.width, len(layout.aspect_ratios), classes, layout.norm())
    for branch in (head.classification_head, head.regression_head):
        branch.conv = branch.conv[: layout.tower_depth]
    anchors = layout.anchors(backbone.strides)
    return RetinaNet(backbone, classes, anchor_generator=anchors, head=head, nms_thresh=layout.nms_iou)


def _faster_rcnn(backbone: PyramidBackbone, classes: int, layout: Layout) -> FasterRCNN:
    pooler = MultiScaleRoIAlign([str(level) for level in range(len(backbone.fpn.inner_blocks))], 7, 2)
    net = FasterRCNN(
        backbone,
        rpn_anchor_generator=layout.anchors(backbone.strides),
        rpn_pre_nms_top_n_train=3 * layout.proposals,
        rpn_pre_nms_top_n_test=3 * layout.proposals,
        rpn_post_nms_top_n_train=layout.proposals,
        rpn_post_nms_top_n_test=layout.proposals,
        box_batch_size_per_image=layout.proposals,
        box_nms_thresh=layout.nms_iou,
        box_roi_pool=pooler,
        box_head=faster_rcnn.TwoMLPHead(layout.width * math.prod(pooler.output_size), layout.region_width),
        box_predictor=faster_rcnn.FastRCNNPredictor(layout.region_width, 1 + classes),
    )
    nn.init.constant_(net.rpn.head.cls_logits.bias, math.log(_FIRST_SCORE))
    nn.init.normal_(net.roi_heads.box_predictor.bbox_pred.weight, std=0.001)
    return net


HEADS: dict[str, Callable[[PyramidBackbone, int, Layout], nn.Module]] = {
    "fcos": _fcos,
    "retinanet": _retinanet,
    "fasterrcnn": _faster_rcnn,
}
