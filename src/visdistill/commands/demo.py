"""`run` on generated scenes, with small networks and no download."""

from pathlib import Path
from typing import Any

from visdistill.commands.run import carry_out
from visdistill.commands.steps.job import plan
from visdistill.config.reading import validate
from visdistill.config.settings import Common, RunSettings
from visdistill.console import say
from visdistill.data.synthetic import write_demo_data
from visdistill.report.records import Results
from visdistill.structures import TaskName

# The teacher learns from every scene's labels. The baseline and the student get a few of them, and the
# student also gets the other scenes with the teacher's answers in place of labels.
_SHARED = {"teacher": "tiny_wide", "student": "tiny", "learning_rate": 8e-3, "encoder_learning_rate": 8e-3}
_DEMOS: dict[TaskName, dict[str, Any]] = {
    "segmentation": {"scenes": 400, "size": (96, 128), "epochs": 200, "teacher_epochs": 12},
    "detection": {"scenes": 400, "size": (96, 128), "epochs": 200, "teacher_epochs": 12},
    "classification": {"scenes": 1600, "size": (48, 48), "epochs": 200, "teacher_epochs": 12},
}


def demo(task: TaskName = "segmentation", out: str | Path | None = None, **options: Any) -> Results:
    """The whole pipeline on synthetic street scenes, in `out` (default `runs/demo-TASK`)."""
    validate(Common, {"task": task}, "Options")
    out, settings = Path(out or f"runs/demo-{task}"), dict(_DEMOS[task])
    data = out / "synthetic-scenes"
    say(f"Generating synthetic street scenes in {data}.")
    write_demo_data(task, data, labelled=settings.pop("scenes"), unlabelled=0, val=100, size=settings["size"])
    job = plan(RunSettings, data, out, None, (), _SHARED | settings | options)
    job.synthetic = True
    return carry_out(job)
