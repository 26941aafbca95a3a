"""The schema of a run's `results.json`. Scores are in percent."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from visdistill.console import printable
from visdistill.errors import UserError
from visdistill.files import write_json
from visdistill.structures import Size, TaskName

FILE_NAME = "results.json"
FORMAT = 1

FileName = Annotated[str, BeforeValidator(printable)]
"""Text taken from a path, which may hold bytes that JSON cannot."""


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class DataRecord(Record):
    name: FileName
    synthetic: bool = False
    classes: list[str]
    splits: dict[str, int] = {}
    """Images in each split."""
    labelled: int
    """Training images whose labels were used."""
    unlabelled: int = 0


class LatencyConditions(Record):
    """How every `latency_ms` of the run was measured, one image at a time."""

    device: str
    threads: int
    input_size: Size


class ModelRecord(Record):
    score: float
    architecture: str | None = None
    params: int | None = None
    bytes: int | None = None
    latency_ms: float | None = None
    """The median."""
    latency_p95_ms: float | None = None
    train_seconds: float | None = None
    agreement: float | None = None
    """How often its answer is the teacher's."""
    per_class: dict[str, float | None] = {}
    details: dict[str, Any] = {}
    """`Scores.details`. The report shows a section for each kind of detail that it finds."""


class GalleryRow(Record):
    caption: FileName = ""
    panels: dict[str, str]
    """Column title to a picture's path, relative to the run folder."""


class Gallery(Record):
    title: str
    rows: list[GalleryRow]
    legend: bool = False
    """Whether the pictures show classes by colour, as masks do."""


class Results(Record):
    format: Literal[1] = 1
    task: TaskName
    metric: str
    split: str
    exported: str | None = None
    """The role of the model in the ONNX file."""
    data: DataRecord
    recipe: str | None = None
    distillation: list[str] = []
    """The terms and the teacher cache, a line each."""
    student_only: list[str] = []
    """What the student got and the baseline did not, as noun phrases: `400 unlabelled images`."""
    notes: list[str] = []
    """Caveats to show beside the figures, a sentence each."""
    latency: LatencyConditions | None = None
    models: dict[str, ModelRecord]
    """By role: `teacher`, `baseline`, `student`, `onnx`, `int8`."""
    galleries: list[Gallery] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        if not path.is_file():
            raise UserError(f"{folder} has no {FILE_NAME}. Give the folder of a finished `visdistill run`.")
        try:
            stored = json.loads(path.read_bytes())
            version = stored.get("format") if isinstance(stored, dict) else None
            if not (isinstance(version, int) and version > FORMAT):
                return cls.model_validate(stored)
        except ValueError as error:
            raise UserError(f"{path} is damaged. Repeat the run's command to rewrite it.\n{error}") from error
        raise UserError(f"{path} has format {version}, but this version reads {FORMAT}. Upgrade visdistill.")

    def write(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, self.model_dump(mode="json", exclude_none=True))
