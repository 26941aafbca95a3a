"""Making out a CSV file: where its rows begin, and what each column holds."""

import re
from collections import Counter
from dataclasses import dataclass, field

from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import IMAGE_SUFFIXES, LABEL_COLUMNS
from visdistill.data.reading.text import fold, listing, read_rows, tidy
from visdistill.errors import UserError, suggest
from visdistill.structures import TaskName

BOX_SIDES = ("xmin", "ymin", "xmax", "ymax")
_UNCLEAR_BOXES = (
    *(("x", "y", "w", "h"), ("x", "y", "width", "height"), ("left", "top"), ("xcenter", "ycenter")),
    *(("bbox",), ("bboxx", "bboxy"), ("xmin", "ymin")),
)
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data_set", "dataset", "is_valid", "is_val")
_FILE_COLUMN = re.compile(r"file|image|img|path|photo|^id")
_SAMPLED_ROWS = 200


@dataclass
class Table:
    file: File
    header: list[str]
    """Empty if the file has none."""
    rows: list[tuple[int, list[str]]]
    """With their line numbers. Each has at least `width` cells."""
    width: int
    image: int
    task: TaskName | None = None
    """`None` if it only lists images."""
    label: int | None = None
    split: int | None = None
    one_hot: list[int] = field(default_factory=list)
    corners: list[int] = field(default_factory=list)
    size: list[int] = field(default_factory=list)
    """The columns of a height and a width."""


def find_table(file: File, folder: Folder) -> Table | None:
    """`None` if no column names the folder's images."""
    rows = [(line, row) for line, row in read_rows(file.path) if not row[0].startswith("# ")]
    sample = [row for _, row in rows[:_SAMPLED_ROWS]]
    found: dict[int, set[str]] = {}
    for row in sample:
        for column, cell in enumerate(row):
            if _names_image(cell, folder):
                found.setdefault(column, set()).add(cell)
    if not found:
        return None
    # Row numbers and labels can look like the names of 1.jpg and 2.jpg, so a suffix or a heading counts more.
    image = max(
        found,
        key=lambda column: (
            any(map(_has_suffix, found[column])),
            any(len(row) > max(column, 1) and _FILE_COLUMN.search(fold(row[column])) for row in sample[:1]),
            len(found[column]),
            -column,
        ),
    )
    first = next(index for index, row in enumerate(sample) if row[image:] and row[image] in found[image])
    filled = Counter(max(index for index, cell in enumerate(row) if cell) + 1 for row in sample[first:])
    width = max(filled, key=lambda count: (filled[count], count))
    above = [
        index
        for index in range(first)
        if sum(map(bool, sample[index])) >= min(2, width) and sample[index][image:]
    ]
    headed = [
        index for index in above if any(_key(cell) in LABEL_COLUMNS for cell in sample[index])
    ] or above[-1:]
    header = [tidy(cell) for cell in sample[headed[-1]]] if headed else []
    body = rows[headed[-1] + 1 :] if headed else rows[first:]
    width = max(width, max((index + 1 for index, cell in enumerate(header) if cell), default=0))
    # Files that were joined repeat their header.
    body = [(line, row + [""] * (width - len(row))) for line, row in body if [*map(tidy, row)] != header]
    table = Table(file, header + [""] * (width - len(header)) if header else [], body, width, image)
    masks = [column for column, cells in found.items() if column != image and any(map(_has_suffix, cells))]
    _find_labels(table, masks, folder.settings.column)
    return table


def _has_suffix(cell: str) -> bool:
    return f".{cell.rpartition('.')[2].lower()}" in IMAGE_SUFFIXES


def _names_image(cell: str, folder: Folder) -> bool:
    return bool(cell) and (_has_suffix(cell) or folder.has_image(cell))


def _key(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", fold(heading))


def _find_labels(table: Table, masks: list[int], given: str | None) -> None:
    keys = [_key(heading) for heading in table.header]
    table.split = next((keys.index(name) for name in _SPLIT_COLUMNS if name in keys), None)
    sides = [key.replace("_", "") for key in keys]
    for names in (BOX_SIDES, ("x1", "y1", "x2", "y2")):
        table.corners = [sides.index(name) for name in names] if set(names) <= set(sides) else table.corners
    for prefix in ("", "img", "image"):
        if {f"{prefix}height", f"{prefix}width"} <= set(sides):
            table.size = [sides.index(f"{prefix}height"), sides.index(f"{prefix}width")]
    for headings in _UNCLEAR_BOXES:
        if not table.corners and set(headings) <= set(sides):
            columns_given = ", ".join(table.header[sides.index(name)] for name in headings)
            raise UserError(
                f"It gives boxes ({columns_given}), but not by both corners in columns of their own. "
                f"Write the columns {', '.join(BOX_SIDES)}, or remove the boxes to classify whole images."
            )
    columns = {column: {row[column] for _, row in table.rows} - {""} for column in range(table.width)}
    others = [c for c in columns if columns[c] and c not in (table.image, table.split, *table.corners)]
    # A column without a heading, among headed ones, holds the row numbers that pandas writes.
    others = [
        column for column in others if not keys or (keys[column] and not keys[column].startswith("unnamed"))
    ]
    known = [keys.index(name) for name in LABEL_COLUMNS if name in keys and keys.index(name) in others]
    # Beside the masks there may be depth maps or further bands.
    mask_columns = [c for c in masks if not keys or "mask" in "".join(keys[c : c + 1]) or c in known]
    if given is not None:
        if _key(given) not in keys and not (given.isdecimal() and 1 <= int(given) <= table.width):
            raise UserError(
                f"It has no column {given!r}. {suggest(given, table.header)} Numbers count from 1."
            )
        table.label = keys.index(_key(given)) if _key(given) in keys else int(given) - 1
    elif not others:
        return
    elif len(mask_columns) == 1:
        table.label = mask_columns[0]
    elif len(others) == 1 or (
        known and not mask_columns and all(_agree(table, known[0], column) for column in known[1:])
    ):
        table.label = (known or others)[0]
    elif keys and not known and all(columns[column] <= {"0", "1", "0.0", "1.0"} for column in others):
        table.one_hot = others
    else:
        choices = listing(repr(table.header[c]) if keys else c + 1 for c in mask_columns or known or others)
        raise UserError(
            f"The label could be in any of the columns {choices}. Name one with `column` in a dataset.yaml."
        )
    table.task = (
        "detection" if table.corners else "segmentation" if table.label in masks else "classification"
    )


def _agree(table: Table, one: int, other: int) -> bool:
    """Whether two columns sort the rows into the same classes, as a name and its id do."""
    pairs = {(row[one], row[other]) for _, row in table.rows}
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})
