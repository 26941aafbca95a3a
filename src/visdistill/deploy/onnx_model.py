"""An exported file behind the same calls as a PyTorch model, so that one evaluation serves both."""

from pathlib import Path

import torch
from torch import Tensor

from visdistill.deploy.runtime import onnxruntime
from visdistill.errors import UserError
from visdistill.models.bands import pick_bands
from visdistill.models.card import ModelCard
from visdistill.models.resizing import resize
from visdistill.structures import Detections

CARD_KEY = "visdistill"
INPUT = "image"


class OnnxModel:
    def __init__(self, path: Path, bands: list[str] | None = None) -> None:
        if not path.is_file():
            raise UserError(f"{path} does not exist. Give a file that `visdistill export` wrote.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads that spin would slow down the PyTorch work between two calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UserError(f"{path} is not a usable ONNX file. Export it again.\n{error}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if CARD_KEY not in metadata:
            raise UserError(f"{path} does not name its classes and bands. Write it with `visdistill export`.")
        self.path = path
        self.card = ModelCard.model_validate_json(metadata[CARD_KEY])
        self._outputs = tuple(output.name for output in self._session.get_outputs())
        size = self._session.get_inputs()[0].shape[2:]
        self._only_size = size if all(isinstance(side, int) for side in size) else None
        self.read_from(bands or self.card.bands)

    def read_from(self, bands: list[str]) -> None:
        self._picked = pick_bands(self.card.bands, bands)

    def run(self, images: Tensor) -> list[Tensor]:
        """Every output of the graph for raw B×C×H×W pixels."""
        pixels = images[:, self._picked].float().contiguous().cpu().numpy()
        return [torch.from_numpy(output) for output in self._session.run(None, {INPUT: pixels})]

    def __call__(self, images: Tensor) -> Tensor | Detections:
        if self._outputs == Detections._fields:
            return Detections(*self.run(images))
        if len(self._outputs) > 1:
            raise UserError(
                f"{self.path} holds raw outputs, not final boxes. Export it without --raw to use it here."
            )
        if self._only_size is None:
            return self.run(images)[0]
        logits = self.run(resize(images.float(), self._only_size))[0]
        return resize(logits, images.shape[2:]) if logits.ndim == 4 else logits
