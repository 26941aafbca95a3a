"""One mapping to classes for all masks of a data set, however each is stored."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from visdistill.data.checking.classes import Classes, by_key, match_names
from visdistill.data.checking.mask_colours import colour_meanings
from visdistill.data.checking.mask_values import Meanings, totals_of, value_meanings, without_void_classes
from visdistill.data.checking.survey import Findings, Surveyed
from visdistill.data.draft import Draft
from visdistill.data.finding.class_lists import ClassList, parse_colour
from visdistill.data.finding.pairing import place_of
from visdistill.data.reading.masks import WHITE, opacity
from visdistill.data.reading.shapes import Shapes
from visdistill.data.reading.text import fold, listing
from visdistill.structures import IGNORE

_GREY = 0x010101


def mask_classes(
    draft: Draft, masks: Surveyed, given: ClassList | None, ignore: list[Any] | None
) -> tuple[Classes, list[dict[int, int]]]:
    """The classes, and for each mask the class index of each value that it stores."""
    values, colours, names = _sorted_out(ignore or [])
    findings = [found for _, found in masks]
    flatten = _flattening(draft, masks)
    by_colour = not draft.codes and _read_by_colour(draft, findings, given, flatten)
    keys = [
        {code: _key(flatten(code) if found.in_colour else code, found, by_colour) for code in found.counts}
        for found in findings
    ]
    counted = []
    for (entry, found), key in zip(masks, keys, strict=True):
        counts = Counter[int]()
        for code, count in found.counts.items():
            counts[key[code]] += count
        counted.append((entry.label_file or entry.name, dict(counts)))
    drawn = any(isinstance(entry.label, Shapes) for entry, _ in masks[:1])
    if drawn:
        meanings, own_ids = _drawn_meanings(draft, counted, given, names)
    elif draft.codes:
        meanings = draft.codes | dict.fromkeys(values)
        for file, own in counted:
            if unknown := sorted(own.keys() - meanings.keys()):
                draft.error(
                    file, f"It holds the value {listing(unknown)}, which {draft.layout} lacks. Correct it."
                )
    elif by_colour:
        meanings = colour_meanings(draft, counted, given, colours | {value * _GREY for value in values})
    else:
        nodata = {found.mask_nodata for found in findings if found.mask_nodata is not None}
        meanings = value_meanings(
            draft,
            counted,
            given,
            None if ignore is None or (names and not values) else values,
            nodata,
            sum(found.edge_greys for found in findings),
        )
    classes = by_key(without_void_classes(draft, meanings, None if ignore is None else names))
    binary = len(classes.names) <= 2 or len(totals_of(counted)) <= 2
    if binary and not draft.codes and not (given and (given.keys or given.colours)):
        _report_folders_of_classes(draft, masks)
    if drawn and len(ids := {own_ids.get(name, 0): name for name in classes.names}) == len(classes.names):
        classes.ids = list(ids)
    elif by_colour or drawn:
        classes.ids = list(range(len(classes.names)))
    elif draft.codes:
        classes.ids = [draft.classes[name] for name in classes.names]
    tables = [{code: classes.indices.get(key[code], IGNORE) for code in key} for key in keys]
    return classes, tables


def _sorted_out(ignore: list[Any]) -> tuple[set[int], set[int], set[str]]:
    """The `ignore` key's values, colours and class names."""
    values, colours, names = set(), set(), set()
    for given in ignore:
        if not isinstance(given, str) or given.startswith("#"):
            colours.add(parse_colour(given))
        elif re.fullmatch(r"-?[0-9]+", given):
            values.add(int(given))
        else:
            names.add(fold(given))
    return values, colours, names


def _report_folders_of_classes(draft: Draft, masks: Surveyed) -> None:
    """Binary masks in masks/road and masks/car would merge, if the images are not sorted likewise."""
    files = [(PurePosixPath(entry.name), PurePosixPath(entry.label_file or "")) for entry, _ in masks]
    folders = {
        place_of(str(mask.parent)): str(mask.parent)
        for image, mask in files
        if mask.parent.name != image.stem
    }
    if len(folders) > len({place_of(str(image.parent)) for image, _ in files}):
        draft.error(
            str(files[0][1]),
            f"The binary masks are sorted into {listing(sorted(folders.values()))}, unlike their images, "
            "so each folder may be a class. Merge them into masks with a value for each class. If all show "
            "one class, write its values in the dataset YAML: `classes: {0: background, 255: object}`.",
        )


def _flattening(draft: Draft, masks: Surveyed) -> Callable[[int], int]:
    """The plain colour of each colour code. What transparency means shows only across all masks."""
    totals = totals_of([(entry.name, found.counts) for entry, found in masks if found.in_colour])
    paints = {code & WHITE for code in totals if opacity(code)}
    if max(totals, default=0) > WHITE and paints in ({0}, {WHITE}):
        return lambda code: opacity(code) * _GREY
    if 0 < totals[0] <= totals[255 << 24]:
        draft.error(
            next(entry.label_file or entry.name for entry, found in masks if 0 in found.counts),
            "It has black paint, among other colours, on a transparent background, and both read as black. "
            "Fill the background with a colour that no class has.",
        )
    return lambda code: code & WHITE


def _read_by_colour(
    draft: Draft, findings: list[Findings], given: ClassList | None, flatten: Callable[[int], int]
) -> bool:
    colours = {flatten(colour) for found in findings if found.in_colour for colour in found.counts}
    if any(colour != (colour & 0xFF) * _GREY for colour in colours):
        return True
    pairs = {pair for found in findings for pair in found.palette.items()}
    colours |= {colour for _, colour in pairs}
    if given and given.colours and all(found.in_colour or found.palette for found in findings):
        return colours <= set(given.colours)
    # Programs that shrink PNGs number each file's colours afresh, so its indices say nothing.
    distinct_within_files = all(len(set(found.palette.values())) == len(found.palette) for found in findings)
    if (
        distinct_within_files
        and len(dict(pairs)) < len(pairs) > len(colours)
        and len(colours) <= 2 * len(dict(pairs))
    ):
        draft.notes.append(
            "The masks' palettes give one colour different indices, so they are read by colour."
        )
        return True
    return False


def _key(code: int, found: Findings, by_colour: bool) -> int:
    """A stored value as a colour, or as a plain value."""
    if found.in_colour:
        return code if by_colour else code & 0xFF
    return found.palette.get(code, (code & 0xFF) * _GREY) if by_colour else code


def _drawn_meanings(
    draft: Draft, counted: list[tuple[str, dict[int, int]]], given: ClassList | None, ignore: set[str]
) -> tuple[Meanings, dict[str, int]]:
    """Shapes carry names and perhaps ids, which are matched like those of boxes. The background is first."""
    files = {code: file for file, counts in counted for code in counts}
    drawn = {code: name for code, name in draft.codes.items() if code and name}
    named = match_names(
        draft, {name: files.get(code, draft.layout) for code, name in drawn.items()}, given, ignore
    )
    listed = [name for name in given.names if name.strip("_").lower() == "background"] if given else []
    background = listed[0] if listed else draft.codes.get(0) or "background"
    spare = max(draft.codes, default=0) + 1
    # Values that no mask holds give every listed class its place in the order.
    meanings: Meanings = {0: background, **dict(enumerate(named.names, start=spare))}
    meanings |= {
        code: None if named.indices[name] == IGNORE else named.names[named.indices[name]]
        for code, name in drawn.items()
    }
    return meanings, dict(zip(named.names, named.ids, strict=True))
