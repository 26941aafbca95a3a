"""`report.html`: one file with no scripts and no outside resources, made from saved records alone."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from visdistill.console import printable
from visdistill.data.drawing import class_colours
from visdistill.errors import UserError
from visdistill.files import write_text
from visdistill.reporting import bill, charts, tables, verdict, wording
from visdistill.reporting.saved_run import SavedRun


def write_report(run_folders: Sequence[Path], out: Path) -> None:
    """Writes the file `out`: one run's report, or a comparison followed by each run's."""
    if not run_folders:
        raise UserError("There is nothing to report on. Give the folder of at least one run.")
    runs = [SavedRun(folder, name) for folder, name in zip(run_folders, _names(run_folders), strict=True)]
    write_page(out, "runs.html", runs=runs, comparable=_comparable(runs))


def write_page(out: Path, template: str, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("visdistill.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        bill=bill,
        charts=charts,
        tables=tables,
        verdict=verdict,
        wording=wording,
        class_colours=class_colours,
        zip=zip,
    )
    write_text(out, printable(environment.get_template(template).render(values)))


def _names(folders: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell the runs apart."""
    paths = [folder.resolve().parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in paths]


def _comparable(runs: Sequence[SavedRun]) -> bool:
    """Whether the records agree on the metric and on the images that were scored."""
    records = [run.results for run in runs]
    tests = {(r.metric, r.split, r.data.name, r.data.splits.get(r.split), *r.data.classes) for r in records}
    return len(tests) == 1
