"""From whatever the user gives as DATA to a checked catalog."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from visdistill.data.catalog import Catalog
from visdistill.data.checking.assembly import assemble
from visdistill.data.checking.survey import survey
from visdistill.data.datasets import dataset_classes, read_datasets
from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.class_lists import ClassList, read_class_file
from visdistill.data.finding.files import File, absolute, walk
from visdistill.data.finding.folder import Folder, list_folder
from visdistill.data.finding.naming import IMAGE_SUFFIXES
from visdistill.data.finding.settings import Settings, find_settings, read_settings
from visdistill.data.finding.split_lists import apply_split_lists
from visdistill.data.formats import (
    cityscapes,
    class_folders,
    coco,
    geojson,
    labelme,
    lists,
    mask_folders,
    table,
    voc,
    yolo,
)
from visdistill.data.reading.header import FileError, blaming
from visdistill.data.reading.masks import Mask
from visdistill.errors import UserError, suggest
from visdistill.structures import TaskName

FORMATS = {
    "lists": lists.read,
    "cityscapes": cityscapes.read,
    "voc": voc.read,
    "coco": coco.read,
    "labelme": labelme.read,
    "yolo": yolo.read,
    "masks": mask_folders.read,
    "geojson": geojson.read,
    "csv": table.read,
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
        draft = read_datasets(source, task)
        _add_unlabelled(draft, extra)
        # A Dataset need not be safe in threads, and nothing tells whether it has changed.
        surveyed = survey(draft, Settings(), None, threads=False)
        return assemble(draft, surveyed, Settings(), dataset_classes(draft, surveyed), "Dataset")
    skip = {os.path.realpath(path) for path in (unlabelled, memo and memo.parent) if path}
    folder = _list(Path(source).expanduser(), skip)
    draft = _recognise(folder, task or folder.settings.task)
    apply_split_lists(draft, folder)
    _drop_repeats(draft)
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
            root = (
                root.parents[1] if root.parent.name.lower() in ("imagesets", "list", "lists") else root.parent
            )
    return list_folder(root, settings, str(file or source), skip - {os.path.realpath(root)})


def _recognise(folder: Folder, task: TaskName | None) -> Draft:
    wanted = folder.settings.format
    if wanted and wanted not in FORMATS:
        raise UserError(f"{folder.settings_file}: {wanted!r} is not a `format`. {suggest(wanted, FORMATS)}")
    unclear = None
    for name, read in FORMATS.items():
        try:
            with blaming(str(folder.root)):
                draft = read(folder, task) if wanted in (None, name) else None
        except FileError as error:
            # A stray table must not keep class folders from being read.
            if name != "csv":
                raise
            unclear, draft = error, None
        if draft is not None:
            if unclear:
                draft.warn(
                    unclear.file, f"It is not used, and the folders give the classes. {unclear.message}"
                )
            if task is None and draft.task == "detection" and _has_masks(folder):
                draft.notes.append(
                    "There are boxes and masks. The boxes are used, unless the task is segmentation."
                )
            return draft
    if unclear:
        raise unclear
    if not folder.images:
        raise UserError(f"{folder.root} holds no JPEG, PNG, TIFF or other images. Give the folder that does.")
    raise UserError(
        f"{folder.root} holds {len(folder.images):,} images, such as {folder.images[0].name}, but no "
        f"{wanted or task or 'known'} labels. Expected are masks named like their images, COCO, VOC, YOLO, "
        "LabelMe or GeoJSON annotations, a CSV of file and label, or a folder for each class. "
        "`images`, `labels` and `task` in a dataset.yaml say where and what they are."
    )


def _has_masks(folder: Folder) -> bool:
    draft = mask_folders.read(folder, None)
    return draft is not None and any(isinstance(entry.label, Mask) for entry in draft.entries)


def _drop_repeats(draft: Draft) -> None:
    """An image that is listed twice in one split counts once, if both agree."""
    first: dict[object, Entry] = {}
    for entry in draft.entries:
        earlier = first.setdefault((entry.image, entry.split or "train"), entry)
        if earlier.label != entry.label:
            draft.error(
                entry.label_file or entry.name,
                f"{entry.name} is listed twice, with different labels (also in {earlier.label_file}). Keep one.",
            )
    if repeats := len(draft.entries) - len(first):
        draft.notes.append(f"{repeats:,} images are listed twice, and count once.")
    labelled = {entry.image for entry in first.values() if entry.split != UNLABELLED}
    draft.entries = [e for e in first.values() if e.split != UNLABELLED or e.image not in labelled]


def _classes_beside(folder: Folder, draft: Draft) -> ClassList | None:
    """The classes in a file such as classes.txt, for labels that do not bring their own."""
    taken = {entry.label_file for entry in draft.entries} | draft.read_files
    if not all(map(str.isdecimal, draft.classes)):
        return None
    for file in (file for file in folder.class_files if file.name not in taken):
        with draft.reading(file.name):
            found = read_class_file(file.path)
            # A labels.csv may just as well be a table of images.
            if not any(
                f"{suffix}\t" in f"{name}\t".replace(" ", "\t")
                for name in found.names[:3]
                for suffix in IMAGE_SUFFIXES
            ):
                return replace(found, file=file.name)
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
