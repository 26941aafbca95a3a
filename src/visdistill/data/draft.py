"""What a format finds: images with their labels as the files give them, not yet decoded or checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from visdistill.data.catalog import Problem
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.reading.header import FileError, blaming
from visdistill.data.reading.masks import Mask
from visdistill.data.reading.objects import Objects
from visdistill.data.reading.sources import ImageArray, ImageFiles
from visdistill.structures import Size, TaskName

Label: TypeAlias = Mask | Objects | str | None
UNLABELLED = "unlabelled"
"""The split of images that are learned from without labels."""


@dataclass
class Entry:
    name: str
    image: ImageFiles
    label: Label = None
    split: str | None = None
    label_file: str | None = None
    stated_size: Size | None = None
    """The image's size according to its annotation."""

    def open(self) -> tuple[ImageFiles | ImageArray, Label]:
        return self.image, self.label


@dataclass
class Draft:
    task: TaskName
    layout: str
    entries: list[Entry] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    """Where the format itself lists the classes: their names, in order, with their ids."""
    codes: dict[int, str | None] = field(default_factory=dict)
    """Where the format itself fixes the mask values: the class of each, `None` for an ignored one."""
    usual_classes: ClassList | None = None
    """What the format's classes are if the user names none."""
    labels_are_positions: bool = False
    """Whether numbers in the labels always count along the class names, even names that are numbers."""
    read_files: set[str] = field(default_factory=set)
    """Lists and tables that gave the entries, and so are no lists of classes or of splits."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def error(self, file: str, message: str) -> None:
        self.problems.append(Problem("error", file, message))

    def warn(self, file: str, message: str) -> None:
        self.problems.append(Problem("warning", file, message))

    @contextmanager
    def reading(self, file: str, where: str = "") -> Iterator[None]:
        """Lists a failure of the block as a problem of the file, and goes on."""
        try:
            with blaming(file):
                yield
        except FileError as error:
            self.error(error.file, f"{where}: {error.message}" if where else error.message)

    def code_of(self, name: str) -> int:
        """The mask value with which shapes of a class are drawn. 0 is the background."""
        if name not in self._drawn:
            self.codes.setdefault(0, "background")
            self._drawn[name] = 0 if name.strip("_").lower() == "background" else len(self.codes)
            self.codes[self._drawn[name]] = name
        return self._drawn[name]

    _drawn: dict[str, int] = field(default_factory=dict, init=False, repr=False)
