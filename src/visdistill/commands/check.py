"""Reading every file of a data set, and saying what was found."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from visdistill.commands.steps.opening import MEMO, Data, as_source
from visdistill.commands.steps.own_outputs import replacing_own
from visdistill.data.contact_sheet import contact_sheet
from visdistill.data.finding.files import CONTACT_SHEET
from visdistill.data.opening import open_data
from visdistill.files import atomic
from visdistill.structures import TaskName

_SIZES_LISTED = 5


def check(
    data: Data,
    out: str | Path | None = None,
    *,
    task: TaskName | None = None,
    unlabelled: str | Path | None = None,
) -> dict[str, Any]:
    """What `check --json` prints. `usable` says that there is no error; `out` gets a contact sheet."""
    folder = None if out is None else Path(out)
    found = open_data(
        as_source(data),
        task=task,
        unlabelled=None if unlabelled is None else Path(unlabelled),
        memo=folder and folder / MEMO,
    )
    sizes = Counter(item.size for items in found.splits.values() for item in items)
    sheet = folder / CONTACT_SHEET if folder and sizes else None
    if sheet:
        with replacing_own(sheet.parent, [sheet]), atomic(sheet) as partial:
            contact_sheet(found).save(partial, quality=90)
    return {
        "usable": all(problem.severity != "error" for problem in found.problems),
        "task": found.task,
        "layout": found.layout,
        "classes": found.classes,
        "bands": len(found.bands),
        "band_names": found.bands,
        "splits": {name: len(items) for name, items in found.splits.items()},
        "unlabelled": len(found.unlabelled),
        "sizes": {f"{height}x{width}": count for (height, width), count in sizes.most_common(_SIZES_LISTED)},
        "class_counts": found.class_counts,
        "notes": found.notes,
        "problems": [asdict(problem) for problem in found.problems],
        "contact_sheet": sheet and str(sheet),
    }
