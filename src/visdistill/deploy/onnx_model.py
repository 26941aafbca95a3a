"""An exported file behind the same calls as a PyTorch model, so that one evaluation serves both."""

from pathlib import Path

import torch
from torch import Tensor

from visdistill.deploy.runtime import onnxruntime
from visdistill.errors import UserError
from visdistill.models.bands import pick_bands
from visdistill.models.detection.detector import MAX_DETECTIONS, best_pairs
from visdistill.models.detection.geometry import suppress, take
from visdistill.models.folder import parse_card
from visdistill.models.resizing import resize
from visdistill.structures import Detections

CARD_KEY = "visdistill"
INPUT = "image"

_USUAL_IOU = 0.6
_LEAST_SCORE = 0.01


def open_session(graph: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # Its warnings are for those who write graphs.
    # Idle threads that spin would slow down the PyTorch work between two calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class OnnxModel:
    def __init__(self, path: Path, bands: list[str] | None = None, draft: bytes | None = None) -> None:
        """`draft` is the content of a file that is yet to be written to `path`."""
        if draft is None and not path.is_file():
            raise UserError(f"{path} does not exist. Give a file that `visdistill export` wrote.")
        try:
            self._session = open_session(draft or path)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UserError(f"{path} is not a usable ONNX file. Export it again.\n{error}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if CARD_KEY not in metadata:
            raise UserError(f"{path} does not name its classes and bands. Write it with `visdistill export`.")
        self.path = path
        self.card = parse_card(metadata[CARD_KEY], path)
        rows, _, *size = self._session.get_inputs()[0].shape
        self._one_at_a_time = rows == 1
        self._only_size = size if all(isinstance(side, int) for side in size) else None
        self.read_from(bands or self.card.bands)

    def read_from(self, bands: list[str]) -> None:
        self.incoming_bands, self._picked = list(bands), pick_bands(self.card.bands, bands)

    def fitted(self, images: Tensor) -> Tensor:
        """Raw B×C×H×W pixels in the graph's own bands, and stretched if it takes only one size."""
        return resize(images[:, self._picked].float().cpu(), self._only_size or images.shape[2:]).contiguous()

    def run(self, images: Tensor) -> list[Tensor]:
        """Every output of the graph for raw B×C×H×W pixels."""
        fitted = self.fitted(images)
        answers = [
            map(torch.from_numpy, self._session.run(None, {INPUT: part.numpy()}))
            for part in (fitted.split(1) if self._one_at_a_time else [fitted])
        ]
        return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*answers, strict=True)]

    def __call__(self, images: Tensor) -> Tensor | Detections:
        first, *others = self.run(images)
        height, width = images.shape[2:]
        if not others:
            return resize(first, (height, width)) if first.ndim == 4 else first
        if self._only_size:
            first = first * torch.tensor([width / self._only_size[1], height / self._only_size[0]] * 2)
        return Detections(first, *others) if len(others) > 1 else self._suppressed(first, others[0])

    def _suppressed(self, boxes: Tensor, class_scores: Tensor) -> Detections:
        """What is left to the device by a raw detector's B×A×4 boxes and B×A×K scores."""
        scores, anchors, labels = best_pairs(class_scores)
        boxes, iou = take(boxes, anchors), self.card.options.get("nms_iou", _USUAL_IOU)
        apart = boxes + (boxes.max() + 1) * labels[..., None]
        best, kept = suppress(apart, scores, iou, MAX_DETECTIONS, _LEAST_SCORE)
        return Detections(take(boxes, best), scores.gather(1, best) * kept, labels.gather(1, best))
