"""One list of classes for labels that come as names or ids."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from visdistill.data.draft import Draft
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.reading.text import fold, listing, natural
from visdistill.errors import suggest
from visdistill.structures import IGNORE

IGNORED_NAMES = ("__ignore__", "_ignore_")


@dataclass
class Classes:
    names: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    indices: dict = field(default_factory=dict)
    """The class index, or `IGNORE`, of each name, value or colour in the labels."""


def by_key(meanings: Mapping[int, str | None]) -> Classes:
    """From the name of each mask value. Values of one name are one class, and `None` is ignored."""
    classes, places = Classes(), dict[str, int]()
    for value, name in meanings.items():
        if name is not None and name not in places:
            places[name] = len(places)
            classes.names.append(name)
            classes.ids.append(value)
        classes.indices[value] = IGNORE if name is None else places[name]
    return classes


def match_names(
    draft: Draft, found: Mapping[str, str], given: ClassList | None, ignore: Iterable[object]
) -> Classes:
    """`found` has each label as the files spell it, with a file that does. `given` is the user's list."""
    ignored = {fold(str(name)) for name in (*ignore, *IGNORED_NAMES)}
    ids = {name: id_ for name, id_ in draft.classes.items() if fold(name) not in ignored}
    labels = [label for label in found if fold(label) not in ignored]
    meaning = _given_meanings(draft, given, {*ids, *labels}, ids) if given else {name: name for name in ids}
    loosely = {_loose(label): name for label, name in reversed(meaning.items())}
    for label in labels:
        if label in meaning:
            continue
        if name := loosely.get(_loose(label)):
            draft.notes.append(f"The label {label!r} is read as {name!r}.")
            meaning[label] = name
        elif given is None:
            meaning[label] = loosely[_loose(label)] = label
        else:
            draft.error(
                found[label],
                f"The label {label!r} is not among the classes in {given.file}. {suggest(label, meaning)} "
                "Add it there, or list it under `ignore` in the dataset YAML.",
            )
    names = list(dict.fromkeys(name for name in meaning.values() if fold(name) not in ignored))
    if given is None:
        names = [*ids, *sorted((name for name in names if name not in ids), key=natural)]
    places = {name: index for index, name in enumerate(names)}
    own_ids: dict[str, list[int]] = defaultdict(list)
    for label, name in meaning.items():
        own_ids[name] += [ids[label]] if label in ids else [int(label)] if label.isdecimal() else []
    chosen = [own_ids[name][0] for name in names if own_ids[name]]
    if left_out := [
        label
        for label in found
        if (label in meaning and meaning[label] not in places) or fold(label) in ignored
    ]:
        draft.notes.append(f"Labels that are ignored: {listing(left_out)}.")
    return Classes(
        names,
        chosen if len(set(chosen)) == len(names) else _filled(names, own_ids),
        {label: places.get(meaning.get(label, ""), IGNORE) for label in found},
    )


def _filled(names: list[str], own_ids: Mapping[str, list[int]]) -> list[int]:
    """Classes keep the ids they have, and the others count on from the largest."""
    ids: dict[int, None] = {}
    spare = max((id_ for name in names for id_ in own_ids[name]), default=-1) + 1
    for name in names:
        if own_ids[name] and own_ids[name][0] not in ids:
            ids[own_ids[name][0]] = None
        else:
            ids[spare] = None
            spare += 1
    return list(ids)


def _loose(name: str) -> str:
    # Single letters are characters to be recognised, and there `A` is not `a`.
    return name if len(name) == 1 else fold(name).replace("_", " ")


def _given_meanings(
    draft: Draft, given: ClassList, labels: set[str], ids: Mapping[str, int]
) -> dict[str, str]:
    """The class of each label, in the order of the user's list."""
    names = [name for name in given.names if name not in IGNORED_NAMES]
    positions = draft.labels_are_positions
    numbered = positions or (all(map(str.isdecimal, labels)) and not labels <= set(names))
    if given.keys:
        listed = set(names)
        by_id = {str(id_): name for name, id_ in ids.items() if name not in listed}
        meaning = {by_id.get(key, key): name for key, name in zip(given.keys, given.names, strict=True)}
    elif numbered:
        # A list that begins with the background counts from 0, whatever the labels are.
        from_one = (
            not positions
            and "0" not in labels
            and str(len(names)) in labels
            and "background" not in fold(names[0])
        )
        if from_one:
            draft.notes.append(f"The labels count from 1, so 1 is {names[0]!r}.")
        meaning = {str(index): name for index, name in enumerate(names, start=from_one)}
    else:
        meaning = {}
    if not given.keys and not numbered:
        # LabelMe's lists begin with a background that no box or image has.
        names = [
            name
            for name in names
            if name in labels or name.strip("_") != "background" or name == "background"
        ]
    return meaning | {name: name for name in names if name not in meaning and not numbered}
