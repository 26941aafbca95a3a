"""`run` on generated scenes, with small networks and no download."""

from pathlib import Path
from typing import Any

from visdistill import ranks
from visdistill.commands.run import carry_out
from visdistill.commands.steps.claim import claimed
from visdistill.commands.steps.frozen_plan import read_plan
from visdistill.commands.steps.planning import plan
from visdistill.config.reading import validate
from visdistill.config.settings import Common, RunSettings
from visdistill.console import say
from visdistill.data.synthetic import write_demo_data
from visdistill.errors import UserError
from visdistill.reporting.records import Results
from visdistill.structures import TaskName

_SHARED = {
    "teacher": "tiny_wide",
    "student": "tiny",
    "learning_rate": 8e-3,
    "label_fraction": 0.02,
}
_DEMOS: dict[TaskName, dict[str, Any]] = {
    "segmentation": {"scenes": 400, "size": (96, 128), "epochs": 500, "teacher_epochs": 12},
    "detection": {"scenes": 600, "size": (96, 128), "epochs": 240, "teacher_epochs": 10, "recipe": "boxes"},
    "classification": {
        "scenes": 2000,
        "size": (48, 48),
        "epochs": 600,
        "recipe": "mobile-classifier",
        "teacher_epochs": 12,
    },
}


def demo(task: TaskName = "segmentation", out: str | Path | None = None, **options: Any) -> Results:
    """The whole pipeline on synthetic street scenes, in `out` (default `runs/demo-TASK`).

    The teacher learns from every scene's labels, and the baseline and the student from a few.
    """
    validate(Common, {"task": task}, "Options")
    out, settings = Path(out or f"runs/demo-{task}"), dict(_DEMOS[task])
    data = out / "synthetic-scenes"
    scenes = {"labelled": settings.pop("scenes"), "unlabelled": 0, "val": 100, "size": settings["size"]}
    with claimed(out):
        # A folder that holds a run keeps that run's scenes, whatever task is asked for now.
        if not (frozen := read_plan(out, RunSettings)[0]):
            say(f"Generating synthetic street scenes in {data}.")
            ranks.on_main(lambda: write_demo_data(task, data, **scenes))
        elif frozen["task"] != task or not data.is_dir():
            raise UserError(f"{out} holds another run. Choose another --out, or delete that folder.")
        job = plan(RunSettings, data, out, None, (), _SHARED | settings | options)
        job.synthetic = True
        return carry_out(job, teacher_labels=job.data.splits["train"])
