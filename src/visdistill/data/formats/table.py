"""A CSV file with an image on each row, and its class, its mask or one of its boxes."""

import re
from contextlib import suppress

from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.columns import BOX_SIDES, Table, find_table
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder, split_of_annotations
from visdistill.data.finding.listed import join_listed_bands, report_unlisted
from visdistill.data.finding.naming import split_named
from visdistill.data.finding.split_lists import without_unions
from visdistill.data.formats.lists import masked
from visdistill.data.reading.header import blaming
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.text import is_set, label_text, number, stated_size
from visdistill.errors import UserError
from visdistill.structures import Size, TaskName

# What spreadsheets, pandas and R write for a missing value.
_NO_LABEL = re.compile(r"|n/a|(?-i:NA)|nan|null|#(n/a|div/0!|value!|ref!|name\?)", re.IGNORECASE)


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    tables = []
    for file in without_unions(folder.with_suffix(".csv", ".tsv")):
        source = File(file.path, file.name, split_of_annotations(file))
        with blaming(file.name):
            if table := find_table(source, folder):
                tables.append(table)
    # Competitions list their test images with no labels, or with made-up ones.
    for table in [table for table in tables if "submission" in table.file.stem.lower() or not table.task]:
        tables.remove(table)
        for _, row in table.rows if table.file.split == "test" or table.task else []:
            with suppress(UserError):
                folder.find(row[table.image], table.file).split = "test"
    tables = [table for table in tables if task in (None, table.task)]
    if not tables:
        return None
    draft = Draft(tables[0].task or "classification", "CSV table")
    for table in tables:
        if table.task != draft.task:
            raise UserError(
                f"{table.file.name} and {tables[0].file.name} hold labels for different tasks. Give `task`."
            )
        _add(draft, folder, table)
    join_listed_bands(draft, folder)
    _report_odd_labels(draft)
    _report_several_labels(draft, folder)
    if not folder.names_annotations:
        images = folder.photos if draft.task == "segmentation" else folder.images
        report_unlisted(draft, folder, images, "row in the table")
    return draft


def _add(draft: Draft, folder: Folder, table: Table) -> None:
    draft.read_files.add(table.file.name)
    if table.label is not None and table.header:
        draft.notes.append(
            f"The labels are in the column {table.header[table.label]!r} of {table.file.name}."
        )
    boxes: dict[str, list[Box]] = {}
    named = folder.classes.names if folder.classes else []
    for line, row in table.rows:
        with draft.reading(table.file.name, f"Line {line}"):
            if any(row[table.width :]):
                raise UserError(
                    "It has more cells than the other rows. Put quotes around names with separators."
                )
            image = folder.find(row[table.image], table.file)
            split = _split(table, row) or table.file.split or image.split
            label = _label(table, row, named)
            if table.corners:
                if image.path not in boxes:
                    objects = Objects(boxes.setdefault(image.path, []))
                    draft.entries.append(
                        Entry(
                            image.name, image.source, objects, split, table.file.name, _image_size(table, row)
                        )
                    )
                if any(row[column] for column in table.corners):
                    x0, y0, x1, y1 = (number(row[column]) for column in table.corners)
                    if not label:
                        raise UserError(f"Its box ({', '.join(BOX_SIDES)}) has no class. Add one.")
                    boxes[image.path].append(Box(label, (x0, y0, x1, y1)))
            elif not label or split == UNLABELLED:
                image.split = split
                if split in (None, "train", UNLABELLED):
                    draft.entries.append(Entry(image.name, image.source, split=UNLABELLED))
                if split not in ("test", UNLABELLED):
                    draft.warn(
                        table.file.name, f"Line {line}: {image.name} has no label. Add one to use it fully."
                    )
            elif draft.task == "segmentation":
                draft.entries.append(masked(image, folder.find(label, table.file, mask=True), split))
            else:
                draft.entries.append(Entry(image.name, image.source, label, split, table.file.name))


def _image_size(table: Table, row: list[str]) -> Size | None:
    """The size that a row of a box gives its image. Some tables give the box's own size instead."""
    if not table.size or not all(row[column] for column in table.corners):
        return None
    size = stated_size(*(row[column] for column in table.size))
    x0, y0, x1, y1 = (number(row[column]) for column in table.corners)
    of_box = size and abs(size[0] - abs(y1 - y0)) <= 1 and abs(size[1] - abs(x1 - x0)) <= 1
    return None if of_box else size


def _report_several_labels(draft: Draft, folder: Folder) -> None:
    """`cat|dog` is two labels. So is `cat, dog` or `cat dog`, where each is a label elsewhere."""
    entries = {entry.label: entry for entry in draft.entries if isinstance(entry.label, str)}
    for label, entry in entries.items():
        parts = set(re.split(r"\s*[;,]\s*" if re.search("[;,]", label) else " ", label))
        several = "|" in label or (len(parts) > 1 and parts <= entries.keys())
        if several and not (folder.classes and label in folder.classes.names):
            draft.error(
                str(entry.label_file),
                f"{entry.name} has several labels, {label!r}, and an image can have only one. Keep one or, "
                "if that is one name, list all `classes` in the dataset YAML.",
            )


def _report_odd_labels(draft: Draft) -> None:
    """A word among numbers is a slip or a remark, not a class."""
    entries = [entry for entry in draft.entries if isinstance(entry.label, str)]
    odd = [entry for entry in entries if not re.fullmatch(r"-?[0-9]+", str(entry.label))]
    for entry in odd if len(odd) < len(entries) / 5 and len({e.label for e in odd}) == len(odd) else []:
        draft.error(
            str(entry.label_file),
            f"{entry.name} has the label {entry.label!r}, but the others are numbers. Correct it.",
        )


def _label(table: Table, row: list[str], classes: list[str]) -> str:
    if table.label is not None:
        cell = row[table.label]
        return "" if _NO_LABEL.fullmatch(cell) and cell not in classes else label_text(cell)
    marked = [table.header[column] for column in table.one_hot if is_set(row[column])]
    if len(marked) > 1:
        raise UserError(
            "It marks several classes, and an image can have only one. Choose one `column` instead."
        )
    return marked[0] if marked else ""


def _split(table: Table, row: list[str]) -> str | None:
    if table.split is None or not (cell := row[table.split]):
        return None
    if re.fullmatch(r"is.?val.*", table.header[table.split].lower()):
        return "val" if is_set(cell) else "train"
    if not (split := split_named(cell)):
        raise UserError(f"{cell!r} is not a split. Write train, val or test.")
    return split
