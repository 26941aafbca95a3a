"""What all the contestants of one task have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visdistill.commands.steps.job import Job
from visdistill.commands.steps.planning import plan
from visdistill.config.settings import DistillSettings

PAIRS: dict[str, dict[str, Any]] = {
    "segmentation": {
        "teacher": "torchvision:deeplabv3_resnet50",
        "student": "torchvision:deeplabv3_mobilenet_v3_large",
        "epochs": 30,
    },
    # The default teacher keeps the size that it was pretrained at.
    "classification": {"teacher_size": "224x224"},
    "detection": {},
}
GPU_SEGMENTATION = {"teacher": "torchvision:deeplabv3_resnet101", "size": "512x1024", "batch_size": 4}


@dataclass(frozen=True)
class Match:
    data: Path
    scratch: Path
    options: dict[str, Any]
    whole: bool

    def job(self, name: str, **options: Any) -> Job[DistillSettings]:
        """Weights do not change the cost of a step, and random ones need no download."""
        options |= {"teacher_weights": "none", "student_weights": "none"}
        # The clock for checkpoints also runs in the others' turns. This gives one a minute, as by default.
        options["checkpoint_seconds"] = 300
        return plan(DistillSettings, self.data, self.scratch / name, None, (), self.options | options)
