"""What the values in masks mean: which are classes, and which are ignored."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from visdistill.data.checking.classes import IGNORED_NAMES
from visdistill.data.draft import Draft
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.reading.text import fold, listing

Meanings: TypeAlias = dict[int, str | None]
"""The class name of each value or colour, in class order. `None` is ignored."""
FileCounts: TypeAlias = Sequence[tuple[str, dict[int, int]]]
"""Each mask file with its pixels of each value or colour."""

VOID_NAMES = ("void", "ignore", "ignored", "unlabelled", "unlabeled", "nodata", "no data", *IGNORED_NAMES)
_BINARY = ("background", "foreground")


def totals_of(masks: FileCounts) -> Counter[int]:
    totals = Counter[int]()
    for _, counts in masks:
        totals.update(counts)
    return totals


def value_meanings(
    draft: Draft,
    masks: FileCounts,
    given: ClassList | None,
    ignore: set[int] | None,
    nodata: set[int],
    edge_greys: int,
) -> Meanings:
    """`ignore` is the user's choice, if any; `nodata` holds the values that the mask files tag as such.

    `edge_greys` counts the pixels that lie on a slope from black to white.
    """
    totals = totals_of(masks)
    names = [name for name in given.names if name not in IGNORED_NAMES] if given else []
    meanings: Meanings
    if given and given.keys and all(key.lstrip("-").isdecimal() for key in given.keys):
        meanings = {int(key): name for key, name in zip(given.keys, given.names, strict=True)}
        void = {value for value in totals if value not in meanings and (value < 0 or value in {255, *nodata})}
    elif len(names) <= 2 and (
        _is_smoothed_binary(totals) or (not ignore and _has_only_edge_greys(totals, edge_greys))
    ):
        draft.warn(
            max(masks, key=lambda mask: len(mask[1]))[0],
            "The masks are black and white with blurred edges, as JPEG or resizing leaves them, "
            "so values from 128 up are foreground. Exact masks are better.",
        )
        pair = _binary_names(names)
        return {value: pair[value >= 128] for value in (0, 255, *totals)}
    else:
        void = _usual_void(draft, masks, set(totals), names, nodata) if ignore is None else ignore
        meanings = _name_values(draft, sorted(set(totals) - void), names)
    void = void if ignore is None else ignore
    if shown := sorted(void & set(totals)):
        share = sum(totals[value] for value in shown) / totals.total()
        draft.notes.append(
            f"Mask value {listing(shown)} ({share:.1%} of pixels) is ignored. "
            "`ignore` in the dataset YAML changes that."
        )
    meanings |= dict.fromkeys(void)
    _report_unnamed(draft, masks, meanings, given)
    return meanings


def _binary_names(names: list[str]) -> Sequence[str]:
    return names if len(names) == 2 else (_BINARY[0], names[0]) if names else _BINARY


def _is_smoothed_binary(totals: Counter[int]) -> bool:
    if len(totals) < 6 or min(totals) < 0 or max(totals) > 255:
        return False
    dark, light = ([count for value, count in totals.items() if abs(value - end) < 24] for end in (0, 255))
    # Class indices with a void of 255 have no near-white values, and no dark ones as rare as noise.
    # Nor are a few codes such as 250 or 254 beside them a blur, which has many values or few pixels.
    blurred = len(light) > 3 or 2 * totals[255] > totals.total() - totals[0]
    return blurred and len(light) > 1 and bool(dark) and sum(dark) + sum(light) > 0.8 * totals.total()


def _has_only_edge_greys(totals: Counter[int], edge_greys: int) -> bool:
    greys = totals.total() - totals[0] - totals[255]
    # Averaging leaves some greys off the slopes, where it thins out fine lines.
    return any(24 <= value < 232 for value in totals) and edge_greys >= 0.8 * greys


def _usual_void(
    draft: Draft, masks: FileCounts, values: set[int], names: list[str], nodata: set[int]
) -> set[int]:
    void = {
        value
        for value in values
        if value < 0 or value == 65535 or (value in nodata and value not in (0, 255))
    }
    if values == {0, 65535}:
        return set()
    others = sorted(values - void - {255})
    if 255 in values and _is_255_void(draft, masks, others, names, 255 in nodata):
        void.add(255)
    # Rasterising tools tag 0 as nodata even where it is the background.
    rest = values - void - {0}
    if 0 in nodata and len(rest) > 1 and (not names or max(rest) >= len(names) >= len(rest)):
        void.add(0)
    return void


def _is_255_void(draft: Draft, masks: FileCounts, others: list[int], names: list[str], tagged: bool) -> bool:
    if len(names) > 255 or (others and others[-1] >= 254):
        return False
    if others in ([], [0]):
        return len(names) > 2
    if others == [0, 1] and len(names) <= 2 and not any(1 in counts and 255 in counts for _, counts in masks):
        draft.error(
            next(file for file, counts in masks if 255 in counts),
            "Some masks hold 0 and 255, and others 0 and 1. "
            "In the dataset YAML, write `ignore: 255` if 255 is "
            "unlabelled, or `classes: {0: background, 1: object, 255: object}` if both are the object.",
        )
    if tagged or others[-1] < len(names):
        return True
    if names:
        return len(others) + 1 != len(names)
    steps = [after - before for before, after in zip(others, [*others[1:], 255], strict=True)]
    # Grey levels that are spread out to be seen, such as 0, 128 and 255, are all classes.
    return min(steps) < 25 or max(steps) > 2 * min(steps)


def _name_values(draft: Draft, values: list[int], names: list[str]) -> Meanings:
    count = len(names)
    if (
        count <= 2
        and values
        and (values in ([0, 255], [255], [0, 65535]) or (values == [0, 1] and count < 2))
    ):
        pair = _binary_names(names)
        draft.notes.append(f"The masks are binary: 0 is {pair[0]!r} and {values[-1]} is {pair[1]!r}.")
        return {0: pair[0], values[-1]: pair[1]}
    if not names:
        if values:
            draft.notes.append(
                "Classes are called by their mask values. A classes.txt names them, one a line."
            )
        return {value: str(value) for value in values}
    if not values or (values[0] >= 0 and values[-1] < count):
        return dict(enumerate(names))
    if values[0] >= 1 and values[-1] == count:
        values = list(range(1, count + 1))
    elif len(values) != count:
        return dict(enumerate(names))
    pairs = listing(f"{value} is {name!r}" for value, name in zip(values, names, strict=True))
    draft.notes.append(f"Mask values take the class names in rising order: {pairs}.")
    return dict(zip(values, names, strict=True))


def _report_unnamed(draft: Draft, masks: FileCounts, meanings: Meanings, given: ClassList | None) -> None:
    for file, counts in masks:
        if unnamed := sorted(counts.keys() - meanings.keys()):
            source = f"the {len(given.names)} classes in {given.file}" if given else "the classes"
            draft.error(
                file,
                f"It holds the value {listing(unnamed)}, which is none of {source}. "
                "In the dataset YAML, name "
                "every value (`classes: {0: background, 1: road}`), or list the unlabelled ones under "
                "`ignore`.",
            )


def without_void_classes(draft: Draft, meanings: Meanings, ignored_names: set[str] | None) -> Meanings:
    """Ignores the classes that the user lists or, failing that, those with a name such as `void`."""
    unwanted = set(VOID_NAMES) if ignored_names is None else {*ignored_names, *IGNORED_NAMES}
    names = {name for name in meanings.values() if name is not None}
    void = sorted(name for name in names if fold(name) in unwanted)
    if not void or (ignored_names is None and len(names) - len(void) < 2):
        return meanings
    draft.notes.append(
        f"The class {listing(map(repr, void))} is ignored. `ignore` in the dataset YAML changes that."
    )
    return {value: None if name in void else name for value, name in meanings.items()}
