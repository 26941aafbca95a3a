"""Rebuilding the report from saved records."""

from pathlib import Path

from visdistill.console import say
from visdistill.errors import UserError
from visdistill.reporting.page import write_report


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Writes one run's `report.html` in its folder, or several runs side by side to `comparison.html`.

    `out` is another HTML file, or a folder for it.
    """
    if not runs:
        raise UserError("Name at least one run folder.")
    folders = [Path(run) for run in runs]
    name, place = ("report.html", folders[0]) if len(folders) == 1 else ("comparison.html", Path())
    path = place if out is None else Path(out)
    path = path if path.suffix.lower() in (".html", ".htm") else path / name
    write_report(folders, path)
    say(f"Report: {path}")
    return path
