"""Errors that the user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in the input. The message names the file or option, the cause and the remedy.

    The command line prints it without a traceback.
    """


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one."""
    names = list(known)
    if near := get_close_matches(name, names, n=5, cutoff=0.6):
        return f"Did you mean {', '.join(map(repr, near))}?"
    shown = ", ".join(map(repr, names[:12]))
    return f"Known names: {shown}{', ...' if len(names) > 12 else '.'}"


def refuse_newer(stored: object, known: int, source: object) -> None:
    """`stored` is a file's content, whose `format` must be one that this version reads."""
    found = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(found, int) and found > known:
        raise UserError(
            f"{source} has format {found}, but this version reads up to {known}. Upgrade visdistill."
        )
