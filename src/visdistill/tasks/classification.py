"""One class for each image."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from visdistill.data.catalog import Catalog, Sample
from visdistill.data.views.geometry import Placement
from visdistill.data.views.mixing import Mix
from visdistill.files import write_text
from visdistill.losses.supervised import soft_ce
from visdistill.metrics.classification import ClassificationScorer
from visdistill.models.model import Model
from visdistill.structures import Signals, Size
from visdistill.tasks.drift import Gauge, logit_rows, margin_drift
from visdistill.tasks.logits import probabilities, regroup_logits
from visdistill.tasks.sizes import typical_size, with_area
from visdistill.tasks.task import ENCODERS_BEST_FIRST, Hardware, Piece, Predictor
from visdistill.tasks.whole_image import WholeImageTask

_LABEL_SMOOTHING = 0.1


class Classification(WholeImageTask):
    name = "classification"
    scorer = ClassificationScorer
    file_name = "predictions.csv"
    ready_score = 90
    ready_size = (224, 224)
    gauge = Gauge(logit_rows, margin_drift, budget=0.5, drift_a_point=7)
    output_term = MappingProxyType({"loss": "kd", "temperature": 2})
    blends = True
    averages = ("flip",)

    def defaults(self, data: Catalog, hardware: Hardware) -> dict[str, Any]:
        gpu = hardware == "gpu"
        # Pretrained encoders reduce by 32, so even small photos gain from being enlarged.
        side = min(2 * math.sqrt(math.prod(typical_size(data))), 224 if gpu else 192)
        return {
            "teacher": "resnet50",
            "student": "mobilenetv3_small_100",
            "students": list(ENCODERS_BEST_FIRST),
            "size": with_area((1, 1), max(side, 64) ** 2),
            "batch_size": 128 if gpu else 32,
            "steps": 20_000 if gpu else 1000,
            "teacher_steps": {"gpu": 5000, "cpu": 400, "slow_cpu": 150}[hardware],
            "learning_rate": 2e-3,
            "encoder_learning_rate": 1.5e-4,
            "augmentation": {
                "framing": "whole",
                "zoom": (1, 1.6),
                "aspect": 1.33,
                "colour": 0.8,
            },
        }

    def place(
        self, samples: list[Sample], placements: list[Placement], valid: Tensor, classes: int
    ) -> Tensor:
        targets = torch.zeros(len(samples), classes)
        for row, sample in enumerate(samples):
            if isinstance(sample.target, int):
                targets[row, sample.target] = 1
        return targets

    def mix(self, targets: Tensor, mix: Mix) -> Tensor:
        return torch.lerp(targets[mix.partners], targets, mix.kept)

    def loss(self, model: Model, signals: Signals, targets: Tensor) -> Tensor:
        return soft_ce(signals["logits"], targets, _LABEL_SMOOTHING)

    def regroup(self, output: Tensor, sets: list[list[int]]) -> Tensor:
        return regroup_logits(output, sets)

    def answer(self, predictor: Predictor, images: Tensor, sizes: list[Size]) -> Tensor:
        return probabilities(predictor, images).cpu()

    def drawable(self, prediction: Tensor) -> int:
        return int(prediction.argmax())

    def write(self, pieces: Iterable[Piece], predictor: Predictor, out: Path, label_ids: bool) -> None:
        text = io.StringIO()
        rows = csv.writer(text, lineterminator="\n")
        rows.writerow(["file", "class", "probability"])
        for item, _, _, prediction in pieces:
            name = predictor.classes[self.drawable(prediction)]
            rows.writerow([_as_text(item.name), _as_text(name), f"{prediction.max():.6f}"])
        write_text(out / self.file_name, text.getvalue())


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
