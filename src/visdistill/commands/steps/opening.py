"""Opening a data set for a command that needs it whole."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from torch.utils.data import Dataset

from visdistill.console import say, warn
from visdistill.data.catalog import Catalog, Problem
from visdistill.data.opening import open_data
from visdistill.errors import UserError
from visdistill.structures import TaskName

Data: TypeAlias = str | Path | Dataset | Mapping[str, Dataset]

MEMO = ".checked"
_PROBLEMS_SHOWN = 20


def open_usable(
    source: Data, task: TaskName | None, unlabelled: Path | None = None, out: Path | None = None
) -> Catalog:
    """Raises if the check finds an error. What it learns of each file is kept in `out`."""
    data = open_data(as_source(source), task=task, unlabelled=unlabelled, memo=out and out / MEMO)
    for note in data.notes:
        say(note)
    if warnings := listed(data.problems, "warning"):
        warn(warnings)
    if errors := listed(data.problems, "error"):
        raise UserError(f"{data_name(source)} cannot be used as it is.\n{errors}")
    return replace(data, prepared=not data.eight_bit and not isinstance(source, str | Path))


def as_source(source: Data) -> Path | Dataset | Mapping[str, Dataset]:
    return Path(source) if isinstance(source, str) else source


def data_name(source: Data) -> str:
    return Path(source).resolve().name if isinstance(source, str | Path) else type(source).__name__


def listed(problems: list[Problem], severity: str) -> str:
    lines = [f"{problem.file}: {problem.message}" for problem in problems if problem.severity == severity]
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [
            f"... and {len(lines) - _PROBLEMS_SHOWN} more; `visdistill check` lists them."
        ]
    return "\n".join(lines)
