"""Choosing the format that a folder is in."""

from visdistill.data.draft import Draft
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import split_named, stem_names_a_mask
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
from visdistill.data.reading.text import listing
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


def recognise(folder: Folder, task: TaskName | None) -> Draft:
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
            if name != "csv" or folder.names_annotations or _is_named_for_labels(error.file):
                raise
            unclear, draft = error, None
        if draft is not None:
            if unclear:
                draft.warn(
                    unclear.file, f"It is not used, and the folders give the classes. {unclear.message}"
                )
            if task is None and draft.task == "detection" and _has_masks(folder):
                draft.notes.append(
                    "There are boxes and masks. The boxes are used. For the masks, give --task segmentation."
                )
            return draft
    if unclear:
        raise unclear
    if not folder.images:
        raise UserError(f"{folder.root} holds no JPEG, PNG, TIFF or other images. Give the folder that does.")
    others = [
        file.name for file in folder.with_suffix(".csv", ".json", ".xml", ".txt", ".lst", ".shp", ".npy")
    ]
    raise UserError(
        f"{folder.root} holds {len(folder.images):,} images, such as {folder.images[0].name}, but no "
        f"{wanted or task or 'known'} labels{f' (none in {listing(others, 3)})' if others else ''}. "
        "Expected are masks named like their images, COCO, VOC, YOLO, LabelMe or GeoJSON annotations, "
        "a CSV of file and label, or a folder for each class. "
        "`images`, `labels` and `task` in a dataset.yaml say where and what they are."
    )


def _is_named_for_labels(table: str) -> bool:
    stem = File("", table).stem
    return stem_names_a_mask(stem) or split_named(stem) is not None


def _has_masks(folder: Folder) -> bool:
    draft = mask_folders.read(folder, None)
    return draft is not None and any(isinstance(entry.label, Mask) for entry in draft.entries)
