"""Each image's label in terms of the data set's classes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from visdistill.data.checking.classes import Classes, match_names
from visdistill.data.checking.mask_classes import mask_classes
from visdistill.data.checking.survey import Surveyed, digest_of
from visdistill.data.draft import Draft
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.reading.objects import Objects
from visdistill.data.reading.text import listing
from visdistill.structures import IGNORE

_MEASURE = re.compile(r"[-0-9.,; ()\[\]]+")


@dataclass(frozen=True, slots=True)
class Resolved:
    indices: Mapping
    """The class index of each value or name in the label."""
    counts: Mapping[int, int]
    """Pixels, boxes or images of each class index."""
    digest: str


Resolution = tuple[Classes, list[Resolved]]


def resolve_masks(
    draft: Draft, labelled: Surveyed, given: ClassList | None, ignore: list[Any] | None
) -> Resolution:
    classes, tables = mask_classes(draft, labelled, given, ignore)
    resolved = []
    for (_, found), table in zip(labelled, tables, strict=True):
        counts = Counter[int]()
        for code, count in found.counts.items():
            counts[table[code]] += count
        del counts[IGNORE]
        resolved.append(Resolved(table, counts, digest_of(found.mask_digest, sorted(table.items()))))
    return classes, resolved


def resolve_boxes(
    draft: Draft, labelled: Surveyed, given: ClassList | None, ignore: list[Any] | None
) -> Resolution:
    kept, names = [], dict[str, str]()
    total = faulty = specks = 0
    for entry, found in labelled:
        assert isinstance(entry.label, Objects)
        boxes, faults = entry.label.fitted(found.header.size, found.label_orientation)
        kept.append(boxes)
        file = entry.label_file or entry.name
        for box in entry.label.boxes:
            names.setdefault(box.name, file)
        if faults:
            draft.warn(file, f"In {entry.name}, {listing(faults, 5)}. Correct the annotation.")
        total, faulty = total + len(entry.label.boxes), faulty + len(faults)
        specks += sum(max(box.xyxy) <= 1.5 for box in boxes)
    if (total >= 20 and faulty > total / 2) or specks > total / 2:
        draft.error(
            next(iter(names.values())),
            f"{max(faulty, specks):,} of {total:,} boxes do not fit their images, so their coordinates "
            "are not as "
            f"{draft.layout} defines them (corners or sizes, pixels or fractions). Export them again.",
        )
    classes = match_names(draft, names, given, ignore or [])
    resolved = []
    for boxes in kept:
        indices = [classes.indices[box.name] for box in boxes]
        counts = Counter(index for index in indices if index != IGNORE)
        resolved.append(Resolved(classes.indices, counts, digest_of(indices, [box[1:] for box in boxes])))
    return classes, resolved


def resolve_names(
    draft: Draft, labelled: Surveyed, given: ClassList | None, ignore: list[Any] | None
) -> Resolution:
    # The commonest spelling of a name is the one that is kept.
    spellings = Counter(str(entry.label) for entry, _ in labelled)
    files = {str(entry.label): entry.label_file or entry.name for entry, _ in reversed(labelled)}
    measures = [name for name in spellings if _MEASURE.fullmatch(name) and not name.lstrip("-").isdecimal()]
    if given is None and len(measures) > max(5, len(labelled) / 4):
        draft.error(
            files[measures[0]],
            f"Labels such as {measures[0][:40]!r} are measurements, boxes or run lengths, and no classes. "
            "Give each image a class, or convert the labels to masks or COCO JSON. If they are classes, "
            "list them as `classes` in the dataset YAML.",
        )
    classes = match_names(
        draft, {name: files[name] for name, _ in spellings.most_common()}, given, ignore or []
    )
    each = {
        name: Resolved(classes.indices, {} if i == IGNORE else {i: 1}, str(i))
        for name, i in classes.indices.items()
    }
    return classes, [each[str(entry.label)] for entry, _ in labelled]


RESOLVERS = {"segmentation": resolve_masks, "detection": resolve_boxes, "classification": resolve_names}
