"""Rebuilding the report from saved records."""

from pathlib import Path

from visdistill.console import say
from visdistill.errors import UserError
from visdistill.reporting.comparison import write_ranking
from visdistill.reporting.page import write_report
from visdistill.reporting.records import Comparison


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Writes one run's `report.html` in its folder, or several runs side by side to `comparison.html`.

    The folder of a `compare` may be given too, alone. `out` is another HTML file, or a folder for it.
    """
    if not runs:
        raise UserError("Name at least one run folder.")
    folders = [Path(run) for run in runs]
    name, place = ("report.html", folders[0]) if len(folders) == 1 else ("comparison.html", Path())
    path = place if out is None else Path(out)
    path = path if path.suffix.lower() in (".html", ".htm") else path / name
    ranked = [folder for folder in folders if (folder / Comparison.file_name).exists()]
    if ranked and len(folders) > 1:
        raise UserError(
            f"{ranked[0]} holds a comparison of recipes, which has a page of its own. Give it alone."
        )
    if ranked:
        write_ranking(Comparison.read(ranked[0]), path)
    else:
        write_report(folders, path)
    say(f"Report: {path}")
    return path
