"""One command at a time in an output folder."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from visdistill import ranks
from visdistill.commands.steps.opening import MEMO
from visdistill.errors import UserError
from visdistill.faults import explained
from visdistill.files import sweep

LOCK = ".writing"
_SECONDS_WORTH_A_MEMO = 30


@contextmanager
def claimed(out: str | Path) -> Iterator[None]:
    """Around a whole training command, planning included, on every rank."""
    with explained(training=True), ranks.joined(), ExitStack() as held:
        ranks.on_main(lambda: held.enter_context(locked(Path(out))))
        yield


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other commands out of the folder. The system lifts the lock if this process dies."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder.")
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    started, killed = time.monotonic(), (out / LOCK).exists()
    lock = _acquire(out)
    try:
        if killed:
            sweep(out)
        yield
    finally:
        # A command that was refused after a long check of the data should not have to repeat it.
        spare = [MEMO] if time.monotonic() - started < _SECONDS_WORTH_A_MEMO else []
        with suppress(OSError):
            if new and {path.name for path in out.iterdir()} == {LOCK, *spare}:
                (out / MEMO).unlink()
        with suppress(OSError):  # Windows deletes no open file, and there filelock does it.
            (out / LOCK).unlink()
        lock.release()
        for folder in new:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()


def _acquire(out: Path) -> FileLock:
    lock = FileLock(out / LOCK, timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"Another command is writing {out}. Wait for it, stop it, or choose another --out."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot write in {out}: {error.strerror}. Choose another --out.") from error
    return lock
