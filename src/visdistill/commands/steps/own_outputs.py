"""Keeping predictions from replacing files that are not predictions, such as images or true masks."""

import json
from pathlib import Path

from visdistill.errors import UserError
from visdistill.files import write_text

_LIST = ".predicted"


def written_before(out: Path) -> set[Path]:
    names = json.loads((out / _LIST).read_bytes()) if (out / _LIST).exists() else []
    return {out.resolve() / name for name in names}


def claim(out: Path, paths: list[Path]) -> None:
    """Records that these files in `out` are about to be written, unless one of them is the user's."""
    root, ours = out.resolve(), written_before(out)
    wanted = {root / path.relative_to(out) for path in paths}
    if taken := sorted(path for path in wanted - ours if path.exists()):
        raise UserError(f"Predicting would replace {taken[0]}, which is no prediction. Choose another --out.")
    write_text(out / _LIST, json.dumps(sorted(str(path.relative_to(root)) for path in ours | wanted)))
