"""Listing a folder once, without its junk."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from visdistill.data.finding.naming import IMAGE_SUFFIXES, folder_holds_masks, stem_names_a_mask
from visdistill.data.reading.sources import ImageFiles
from visdistill.errors import UserError

_OUTPUTS = {"model.json", "report.html"}
CONTACT_SHEET = "contact_sheet.jpg"
_JUNK = {
    "thumbs.db",
    "desktop.ini",
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    CONTACT_SHEET,
}


@dataclass(slots=True)
class File:
    """Paths are plain text here: `Path` objects are too slow for a hundred thousand files."""

    path: str
    name: str
    """Relative, with forward slashes, and never leading upwards."""
    split: str | None = None
    role: str | None = None
    """`images` or `labels`, if the user has said so."""
    named: bool = False
    """Whether the user has named this very file."""
    band_files: ImageFiles | None = None
    """For a scene that is one file a band."""

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.base.rpartition(".")[0] or self.base

    @property
    def suffix(self) -> str:
        return self.base[len(self.stem) :].lower()

    @property
    def is_image(self) -> bool:
        return self.suffix in IMAGE_SUFFIXES

    @property
    def looks_like_mask(self) -> bool:
        if self.role == "labels":
            return True
        in_folder = folder_holds_masks(self.folder)
        if self.role == "images":
            return in_folder is not False and stem_names_a_mask(self.stem)
        return bool(in_folder) or stem_names_a_mask(self.stem)

    @property
    def source(self) -> ImageFiles:
        return self.band_files or ImageFiles((self.path,))


def walk(folder: Path, skip: Collection[str] = ()) -> Iterator[File]:
    """Every file below a folder, in order. Links are followed, but not in circles."""

    def visit(path: str, prefix: str, above: frozenset[str]) -> Iterator[File]:
        real = os.path.realpath(path)
        if real in above or real in skip:
            return
        try:
            with os.scandir(path) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{path} cannot be listed ({error.strerror}). Check its permissions.") from None
        # A run that was written into the data folder is not data.
        if prefix and _OUTPUTS & {entry.name for entry in entries}:
            return
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _JUNK:
                continue
            if entry.is_dir():
                yield from visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            # Reading a pipe or a device never ends. A broken link stays, to be reported.
            elif entry.is_file() or not Path(entry.path).exists():
                yield File(entry.path, prefix + entry.name)

    return visit(absolute(folder), "", frozenset())


def absolute(path: Path | str) -> str:
    """Without `..`, but with links left as they are, since their names carry meaning."""
    return os.path.normpath(Path(path).absolute())


def shared_depth(paths: Iterable[Sequence[str]]) -> int:
    """How many leading parts the paths have in common."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
