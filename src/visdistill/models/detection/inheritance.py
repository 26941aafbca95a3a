"""Starting a student from its teacher's neck and head."""

from torch import nn

from visdistill.models.detection.detector import Detector

_PARTS = {
    "backbone.fpn.inner_blocks": "the neck's lateral convolutions",
    "backbone.fpn.layer_blocks": "the neck's output convolutions",
    "backbone.fpn.extra_blocks": "the neck's extra levels",
    "head.classification_head.conv": "the class tower",
    "head.regression_head": "the box head",
    "rpn.head": "the proposal head",
    "roi_heads.box_head": "the region head",
}
_CLASS_PARTS = {
    "head.classification_head.cls_logits": "the class layer",
    "roi_heads.box_predictor": "the region classifier",
}


def inherit(student: Detector, teacher: Detector) -> list[str]:
    """Copies each part whose shapes all agree, and says which. Class layers also need the same classes."""
    same_classes = student.card.classes == teacher.card.classes
    own, theirs = dict(student.net.named_modules()), dict(teacher.net.named_modules())
    copied = []
    for path, words in (_PARTS | _CLASS_PARTS if same_classes else _PARTS).items():
        if (
            path in own
            and path in theirs
            and _shapes(own[path])
            and _shapes(own[path]) == _shapes(theirs[path])
        ):
            own[path].load_state_dict(theirs[path].state_dict())
            copied.append(words)
    return copied


def _shapes(part: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in part.state_dict().items()}
