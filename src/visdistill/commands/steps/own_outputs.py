"""Keeping a command from replacing files that it did not write, such as images or corrected masks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from visdistill.commands.steps.claim import locked
from visdistill.commands.steps.inputs import file_digest
from visdistill.data.finding.outputs import LEDGER, read_ledger
from visdistill.errors import UserError
from visdistill.files import write_json

_REMEDY = "Move it, or choose another --out."


@contextmanager
def replacing_own(out: Path, paths: list[Path]) -> Iterator[None]:
    """Around writing these files in `out`. Refuses if one exists and is not as an earlier call left it."""
    with locked(out):
        ledger, wanted = read_ledger(out), {path.relative_to(out).as_posix(): path for path in paths}
        for name, path in wanted.items():
            if path.exists() and (name not in ledger or not path.is_file()):
                raise UserError(f"This would replace {path}, which visdistill did not write. {_REMEDY}")
            if path.exists() and ledger[name] not in (None, file_digest(path)):
                raise UserError(f"This would replace {path}, which has been edited. {_REMEDY}")
        write_json(out / LEDGER, ledger | dict.fromkeys(wanted))
        try:
            yield
        finally:
            ledger = {name: digest for name, digest in ledger.items() if name not in wanted}
            ledger |= {name: file_digest(path) for name, path in wanted.items() if path.is_file()}
            if ledger:
                write_json(out / LEDGER, ledger)
            else:
                (out / LEDGER).unlink()
