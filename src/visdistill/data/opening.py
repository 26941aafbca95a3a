"""From whatever the user gives as DATA to a checked catalog."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from visdistill.data.catalog import Catalog
from visdistill.data.checking.assembly import assemble
from visdistill.data.checking.survey import survey
from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.class_lists import ClassList, read_class_file
from visdistill.data.finding.files import File, absolute, walk
from visdistill.data.finding.folder import Folder, list_folder
from visdistill.data.finding.settings import Settings, find_settings, read_settings
from visdistill.data.formats import class_folders, coco, mask_folders
from visdistill.errors import UserError, suggest
from visdistill.structures import TaskName

FORMATS = {
    "coco": coco.read,
    "masks": mask_folders.read,
    "folders": class_folders.read,
}
"""In the order in which they are tried: those with the surest marks first."""


def open_data(
    source: Path | str | Any,
    *,
    task: TaskName | None = None,
    unlabelled: Path | None = None,
    memo: Path | None = None,
) -> Catalog:
    """Reads and checks every file of a data set. Faults are listed in `problems`, not raised.

    `source` is a folder, a dataset YAML, an annotation file, a `Dataset` of (image, target) pairs, or a
    mapping of split name to `Dataset`. `memo` is a file that keeps what was found in each image and mask,
    so that unchanged ones are not read again.
    """
    extra = _unlabelled_files(Path(unlabelled)) if unlabelled is not None else []
    if not isinstance(source, str | os.PathLike):
        raise NotImplementedError
    skip = {os.path.realpath(path) for path in (unlabelled, memo and memo.parent) if path}
    folder = _list(Path(source).expanduser(), skip)
    draft = _recognise(folder, task or folder.settings.task)
    _add_unlabelled(draft, [*join_bands(folder.unlabelled), *extra])
    given = folder.classes or _classes_beside(folder, draft)
    surveyed = survey(draft, folder.settings, memo, threads=True)
    catalog = assemble(draft, surveyed, folder.settings, given, str(source))
    inside = f"{folder.root}{os.sep}"
    problems = [replace(problem, file=problem.file.removeprefix(inside)) for problem in catalog.problems]
    return replace(catalog, problems=sorted(dict.fromkeys(problems), key=lambda problem: problem.severity))


def _list(source: Path, skip: set[str]) -> Folder:
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a data folder, a dataset YAML or an annotation file.")
    is_yaml = source.suffix.lower() in (".yaml", ".yml")
    if source.is_dir() or is_yaml:
        file = find_settings(source) if source.is_dir() else source
        settings = read_settings(file) if file else Settings()
        root = file.parent if file else source
        if settings.path:
            named = root / Path(settings.path.replace("\\", "/")).expanduser()
            # A YOLO file that travels with its data often names the folder where that once lay.
            if not named.is_dir() and not any(found.is_image for found in walk(root)):
                raise UserError(f"{file}: `path` is {settings.path!r}, which is not a folder. Correct it.")
            root = named if named.is_dir() else root
    else:
        file, settings, root = source, Settings(labels=[absolute(source)]), Path(absolute(source)).parent
        if File("", source.name).is_image or source.suffix.lower() in (
            ".zip",
            ".tar",
            ".gz",
            ".tgz",
            ".xlsx",
        ):
            raise UserError(
                f"{source} is not an annotation file. Give the unpacked folder of images and labels."
            )
        # As in annotations/train.json, whose images lie beside its folder.
        if not any(found.is_image for found in walk(root)):
            root = root.parent
    return list_folder(root, settings, str(file or source), skip - {os.path.realpath(root)})


def _recognise(folder: Folder, task: TaskName | None) -> Draft:
    wanted = folder.settings.format
    if wanted and wanted not in FORMATS:
        raise UserError(f"{folder.settings_file}: {wanted!r} is not a `format`. {suggest(wanted, FORMATS)}")
    for name, read in FORMATS.items():
        if wanted in (None, name) and (draft := read(folder, task)):
            return draft
    if not folder.images:
        raise UserError(
            f"{folder.root} holds no labelled JPEG, PNG, TIFF or other images. Give the folder that does."
        )
    raise UserError(
        f"{folder.root} holds {len(folder.images):,} images, such as {folder.images[0].name}, but no "
        f"{wanted or task or 'known'} labels. Expected are masks named like their images, COCO, VOC, YOLO, LabelMe "
        "or GeoJSON annotations, a CSV of file and label, or a folder for each class. "
        "`images`, `labels` and `task` in a dataset.yaml say where and what they are."
    )


def _classes_beside(folder: Folder, draft: Draft) -> ClassList | None:
    """The classes in a file such as classes.txt, for labels that do not bring their own."""
    annotations = {entry.label_file for entry in draft.entries}
    numbered = all(name.isdecimal() for name in draft.classes)
    for file in folder.class_files if numbered else []:
        if file.name not in annotations:
            with draft.reading(file.name):
                return replace(read_class_file(file.path), file=file.name)
            break
    return None


def _unlabelled_files(folder: Path) -> list[File]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a folder of unlabelled images.")
    if not (files := [file for file in walk(folder) if file.is_image]):
        raise UserError(f"{folder} holds no images. Give a folder of unlabelled images.")
    return [replace(file, name=f"{Path(absolute(folder)).name}/{file.name}") for file in join_bands(files)]


def _add_unlabelled(draft: Draft, files: list[File]) -> None:
    known = {entry.image for entry in draft.entries}
    draft.entries += [
        Entry(file.name, file.source, split=UNLABELLED) for file in files if file.source not in known
    ]
