"""Knowing the files that visdistill wrote itself, so that predictions are not taken for photos."""

import json
import os
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from visdistill.data.finding.files import File

LEDGER = ".written"
_DIGESTS = TypeAdapter(dict[str, str | None])
"""By path in the folder. `None` while the file is being written."""


def read_ledger(out: Path) -> dict[str, str | None]:
    """Without a readable ledger, every file counts as the user's."""
    with suppress(OSError, ValueError):
        return _DIGESTS.validate_python(json.loads((out / LEDGER).read_bytes()))
    return {}


def without_predictions(images: list[File]) -> list[File]:
    """Leaves out the masks and overlays that `predict` wrote among the images."""
    folders = map(Path, {os.path.dirname(file.path) for file in images})  # noqa: PTH120
    outs = {out for folder in folders for out in (folder, *folder.parents)}
    written = {str(out / name) for out in outs for name in read_ledger(out)}
    return [file for file in images if file.path not in written]
