"""Batched operations on xyxy boxes.

Inside a detector, boxes are fractions of the image's width and height. Stretching an image changes neither
them nor their overlaps, so models with different input sizes can exchange boxes.
"""

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder, BoxLinearCoder
from torchvision.ops import nms

_NO_AREA = 1e-12


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of B×N×4 with B×M×4, as B×N×M."""
    left, top, right, bottom = first[:, :, None].unbind(-1)
    x0, y0, x1, y1 = second[:, None].unbind(-1)
    width = (torch.minimum(right, x1) - torch.maximum(left, x0)).clamp(min=0)
    shared = width * (torch.minimum(bottom, y1) - torch.maximum(top, y0)).clamp(min=0)
    union = (right - left) * (bottom - top) + (x1 - x0) * (y1 - y0) - shared
    return shared / union.clamp(min=_NO_AREA)


def contain(boxes: Tensor, points: Tensor) -> Tensor:
    """Which of B×G×4 boxes hold which of A×2 (or B×1×A×2) points, as B×G×A."""
    left, top, right, bottom = boxes[:, :, None].unbind(-1)
    x, y = points.unbind(-1)
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Each image's own rows: B×N×C at B×M indices, as B×M×C."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def decode(coder: BoxCoder | BoxLinearCoder, offsets: Tensor, references: Tensor) -> Tensor:
    """A head's …×4 offsets from reference boxes, which broadcast, to …×4 boxes."""
    if isinstance(coder, BoxLinearCoder):
        return coder.decode(offsets, references)
    flat = coder.decode_single(offsets.reshape(-1, 4), references.expand_as(offsets).reshape(-1, 4))
    return flat.view_as(offsets)


def suppress(boxes: Tensor, scores: Tensor, iou: float, count: int, floor: float) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression of B×N×4 boxes with B×N scores in [0, 1], in a fixed shape.

    Returns B×count indices, the survivors first and best first, and B×count flags, 1 for a survivor.
    Only scores above `floor` can survive.
    """
    survives = torch.zeros_like(scores)
    if torch.onnx.is_in_onnx_export():
        image, _, index = _onnx_survivors(boxes, scores, iou, count, floor).unbind(1)
        survives = survives.index_put((image, index), torch.ones_like(index, dtype=scores.dtype))
    else:
        for row, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
            likely = (image_scores > floor).nonzero()[:, 0]
            survives[row, likely[nms(image_boxes[likely], image_scores[likely], iou)]] = 1
    indices = (scores + survives).topk(min(count, scores.shape[1])).indices
    return indices, survives.gather(1, indices)


def _onnx_survivors(boxes: Tensor, scores: Tensor, iou: float, count: int, floor: float) -> Tensor:
    """One operator for the whole batch. Its rows are image, class and box."""
    limits = [torch.tensor([value]) for value in (count, iou, floor)]
    # The exporter needs a length that depends on the data. Only its symbol is used, never its value.
    unknown_length = scores.nonzero().shape[0]
    return torch.onnx.ops.symbolic(
        "NonMaxSuppression", (boxes, scores[:, None], *limits), dtype=torch.int64, shape=(unknown_length, 3)
    )
