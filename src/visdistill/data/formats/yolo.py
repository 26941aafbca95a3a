"""YOLO: a text file for each image, with a box or a polygon on each line, in fractions of the image."""

import re

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import split_named
from visdistill.data.finding.pairing import pair_annotations, report_singles
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.shapes import Polygon, Shapes, bounds_of, points_of
from visdistill.data.reading.text import head, listing, number, read_lines
from visdistill.errors import UserError
from visdistill.structures import TaskName

_ROW = re.compile(r"^\s*[0-9]+(\.0*)?([ \t,;]+[-+0-9.eE]+){4}", re.MULTILINE)
_LARGEST_FRACTION = 2
Rows = list[tuple[str, list[float]]]


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    lists = {file.path for file in folder.class_files}
    texts = [file for file in folder.with_suffix(".txt") if file.path not in lists and not file.named]
    if task == "classification" or not any(_ROW.search(head(file.path)) for file in texts):
        return None
    pairs, images, others = pair_annotations(folder, texts)
    draft = Draft("detection", "YOLO", labels_are_positions=True)
    found: list[tuple[Entry, Rows]] = []
    for image, file in pairs:
        with draft.reading(file.name):
            rows = [
                _row(*line, has_keypoints=bool(folder.settings.kpt_shape)) for line in read_lines(file.path)
            ]
            found.append((Entry(image.name, image.source, None, image.split or file.split, file.name), rows))
    lengths = {len(values) for _, rows in found for _, values in rows}
    only_polygons = bool(lengths) and min(lengths) > 4
    if not pairs or (task == "segmentation" and not only_polygons):
        return None
    if only_polygons:
        draft.task = task or "segmentation"
        draft.notes += [] if task else ["The polygons are used as masks. For boxes, give --task detection."]
    empty, images = _backgrounds(draft, [image for image, _ in pairs], images)
    for entry, rows in [*found, *((Entry(file.name, file.source, None, file.split), []) for file in empty)]:
        if draft.task == "segmentation":
            shapes = [Polygon([points_of(values)], draft.code_of(name)) for name, values in rows]
            entry.label = Shapes(shapes, relative=True)
        else:
            entry.label = Objects([_box(name, values) for name, values in rows], relative=True)
        draft.entries.append(entry)
    others = [file for file in others if not split_named(file.stem) and _ROW.search(head(file.path))]
    report_singles(draft, images, others, "label file")
    return draft


def _backgrounds(draft: Draft, labelled: list[File], others: list[File]) -> tuple[list[File], list[File]]:
    """In YOLO an image without objects needs no file, but a folder without any file is just not labelled."""
    folders = {file.folder for file in labelled}
    # Photos of face masks are named like masks, with or without a label file.
    masked = {file.folder for file in labelled if file.looks_like_mask}
    empty = [
        file
        for file in others
        if file.folder in folders and (file.folder in masked or not file.looks_like_mask)
    ]
    if empty:
        names = listing((file.name for file in empty), 5)
        draft.notes.append(f"{len(empty):,} images have no label file, so they count as background: {names}.")
    return empty, [file for file in others if file.folder not in folders]


def _row(line_number: int, line: str, *, has_keypoints: bool) -> tuple[str, list[float]]:
    cells = (
        line.replace(", ", " ").split() if len(line.split()) >= 5 else re.split(r"[\s,;]+", line.strip(",;"))
    )
    try:
        class_, *values = map(number, cells)
    except UserError as error:
        raise UserError(f"Line {line_number}: {error}") from None
    # A fifth number is a confidence.
    values = values[:4] if has_keypoints or len(values) == 5 else values
    if len(values) < 4 or len(values) % 2 or class_ < 0 or not class_.is_integer():
        raise UserError(
            f"Line {line_number} is not a class number followed by x, y, width and height, or by a polygon. "
            "Correct it."
        )
    if max(values) > _LARGEST_FRACTION:
        raise UserError(
            f"Line {line_number} is in pixels. YOLO needs fractions of the image's width and height."
        )
    return str(int(class_)), values


def _box(name: str, values: list[float]) -> Box:
    if len(values) > 4:
        return Box(name, bounds_of(points_of(values)))
    x, y, width, height = values
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
