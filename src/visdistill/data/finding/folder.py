"""The files of a data set, each with its split, after the dataset YAML has had its say."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.class_files import CLASS_FILE, read_class_file
from visdistill.data.finding.class_lists import ClassList, class_list, parse_colour
from visdistill.data.finding.files import File, absolute, shared_depth
from visdistill.data.finding.naming import IMAGE_SUFFIXES, folder_holds_masks, split_named
from visdistill.data.finding.settings import Settings
from visdistill.data.reading.header import blaming
from visdistill.data.reading.text import fold, listing, tidy
from visdistill.errors import UserError

_LISTS = (".txt", ".lst", ".list")


@dataclass
class Folder:
    root: Path
    settings: Settings
    settings_file: str
    files: list[File] = field(default_factory=list)
    unlabelled: list[File] = field(default_factory=list)

    @cached_property
    def images(self) -> list[File]:
        """Masks too."""
        return [file for file in self.files if file.is_image]

    @cached_property
    def joined(self) -> list[File]:
        """The images, with files that may be the bands of one scene as one."""
        return join_bands(self.images)

    @cached_property
    def scene_of(self) -> dict[str, File]:
        """By the path of each of those files."""
        return {path: scene for scene in self.joined if scene.band_files for path in scene.band_files.paths}

    @cached_property
    def photos(self) -> list[File]:
        """The images outside folders of masks."""
        masks = [
            file.role == "labels" or (not file.role and folder_holds_masks(file.folder))
            for file in self.images
        ]
        return [file for file, is_mask in zip(self.images, masks, strict=True) if not is_mask] or self.images

    @cached_property
    def _chosen(self) -> list[File]:
        """The annotation files that the user has named, alone or by their folder."""
        return [f for f in self.files if f.role and not f.is_image and not (f.named and f.suffix in _LISTS)]

    @property
    def names_annotations(self) -> bool:
        return any(file.named for file in self._chosen)

    def with_suffix(self, *suffixes: str) -> list[File]:
        return [file for file in self._chosen or self.files if file.suffix in suffixes]

    @cached_property
    def lists(self) -> list[File]:
        """Text files that may list images."""
        files = [file for file in self.files if file.suffix in _LISTS]
        return [file for file in files if file.named] or ([] if self.names_annotations else files)

    @cached_property
    def classes(self) -> ClassList | None:
        """The classes that the dataset YAML gives."""
        settings = self.settings
        given = settings.colours or settings.classes
        with blaming(self.settings_file):
            if isinstance(given, str):
                path = self.place(given)
                with blaming(path):
                    return read_class_file(path)
            if isinstance(settings.colours, dict):
                colours = [parse_colour(value) for value in settings.colours.values()]
                return ClassList(
                    self.settings_file, [tidy(name) for name in settings.colours], colours=colours
                )
            return class_list(self.settings_file, given) if given else None

    @property
    def class_files(self) -> list[File]:
        """Files that are named like a list of classes, the likeliest first."""
        found = [file for file in self.files if not file.is_image and CLASS_FILE.fullmatch(file.base.lower())]
        return sorted(
            found, key=lambda file: (file.name.count("/"), file.suffix == ".json", "class" not in file.base)
        )

    def place(self, given: str) -> str:
        """A path from the dataset YAML. Roboflow's start with a `../` that leads nowhere."""
        given = given.replace("\\", "/")
        for path in (self.root / Path(given).expanduser(), self.root / re.sub(r"^(\.\./)+", "", given)):
            if path.exists():
                return absolute(path)
        raise UserError(
            f"{self.settings_file} names {given!r}, which is not in {self.root}. Correct it or `path`."
        )

    def has_image(self, reference: str) -> bool:
        return fold(reference).replace("\\", "/").rpartition("/")[2] in self._by_ending

    def find(self, reference: str, source: File, *, mask: bool = False) -> File:
        """The image or mask that an annotation file means, even if it was written on another machine."""
        reference = reference.strip().replace("\\", "/")
        parts = [part for part in fold(reference).split("/") if part not in ("", ".", "..")]
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            stem, dot, suffix = ending.rpartition(".")
            found = self._by_ending.get(ending, [])
            if not found and dot + suffix in IMAGE_SUFFIXES:
                # The images may have been converted since.
                found = [file for file in self._by_ending.get(stem, []) if file.looks_like_mask == mask]
            if found and start and parts[start - 1] in self._folder_names:
                # `cats/1.jpg` must not turn into `dogs/1.jpg` when it is missing.
                found = [file for file in found if parts[start - 1] in fold(file.folder).split("/")]
            if found:
                return found[0] if len(found) == 1 else _nearest(found, reference, source, mask)
            if not start and (outside := self._outside(reference, source)):
                return outside
        kind = "mask" if mask else "image"
        raise UserError(f"The {kind} {reference!r} is missing. Add it, or give `path` in the dataset YAML.")

    def _outside(self, reference: str, source: File) -> File | None:
        if reference.startswith("//"):
            return None
        for base in (Path(source.path).parent, self.root):
            path = absolute(base / reference)
            if not path.startswith(str(self.root) + os.sep) and os.path.isfile(path):  # noqa: PTH113
                return File(path, name_in(path, self.root))
        return None

    @cached_property
    def _by_ending(self) -> dict[str, list[File]]:
        index = defaultdict(list)
        for file in [*self.images, *(scene for scene in self.joined if scene.band_files)]:
            endings = _endings(file.name)
            if not file.band_files and file.path in self.scene_of:
                # `a.tif` means the scene, and not `red/a.tif` or `nir/a.tif`.
                endings -= _endings(self.scene_of[file.path].name)
            for ending in endings:
                index[ending].append(file)
        return dict(index)

    @cached_property
    def _folder_names(self) -> set[str]:
        return {part for folder in {file.folder for file in self.images} for part in fold(folder).split("/")}


def _endings(name: str) -> set[str]:
    """What an annotation may call a file: with any of its folders, with or without its suffix."""
    parts = fold(name).split("/")
    endings = {"/".join(parts[start:]) for start in range(len(parts))}
    return endings | {ending.rpartition(".")[0] for ending in endings}


def _nearest(found: list[File], reference: str, source: File, mask: bool) -> File:
    home = source.folder.split("/")

    def closeness(file: File) -> tuple[int, ...]:
        shared = shared_depth([file.folder.split("/"), home])
        exact = file.name == reference.removeprefix("./") or file.name == f"{source.folder}/{reference}"
        return (
            file.looks_like_mask == mask,
            file.split == source.split,
            exact,
            shared,
            file.name.endswith(reference),
        )

    best, second = sorted(found, key=closeness, reverse=True)[:2]
    if closeness(best) == closeness(second):
        raise UserError(
            f"{reference!r} could be any of {listing((file.name for file in found), 3)}. "
            "Write its folder too, or give `images` in the dataset YAML."
        )
    return best


def name_in(path: str, root: Path) -> str:
    parts = Path(path).parts
    return "/".join(parts[shared_depth([parts, root.parts]) or 1 :])


def split_of_annotations(file: File) -> str | None:
    """The split of a file that lists many images: as the user said, or from its name, or from its folder."""
    return file.split if file.named and file.split else split_named(file.stem) or file.split
