"""What the colours in masks mean."""

import re
from collections import Counter

from visdistill.data.checking.mask_values import FileCounts, Meanings, totals_of
from visdistill.data.draft import Draft
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.reading.text import listing

_BLACK, _WHITE = 0x000000, 0xFFFFFF
_ISPRS: Meanings = {
    _WHITE: "impervious_surface",
    0x0000FF: "building",
    0x00FFFF: "low_vegetation",
    0x00FF00: "tree",
    0xFFFF00: "car",
    0xFF0000: "clutter",
    # The eroded ground truth has black boundaries.
    _BLACK: None,
}
_VOC_VOID = 0xE0E0C0
_MOST_FOUND_COLOURS = 256
_SPECK_PIXELS = 8
_TOLERATED_STRAY_SHARE = 0.02


def voc_colour(index: int) -> int:
    """Pascal VOC's palette deals an index's bits out to red, green and blue, from the top bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def shown(colour: int) -> str:
    return f"#{colour:06x} {tuple(colour.to_bytes(3))}"


def colour_meanings(draft: Draft, masks: FileCounts, given: ClassList | None, ignore: set[int]) -> Meanings:
    totals = totals_of(masks)
    for colour in ignore:
        del totals[colour]
    meanings = _table(draft, masks, totals, given) | dict.fromkeys(ignore)
    stray = totals.keys() - meanings.keys()
    serious = sum(totals[colour] for colour in stray) > _TOLERATED_STRAY_SHARE * totals.total()
    for file, counts in masks if meanings else []:
        if own := sorted(counts.keys() & stray, key=lambda colour: -counts[colour]):
            (draft.error if serious else draft.warn)(
                file,
                f"{sum(counts[colour] for colour in own):,} pixels have stray colours that belong to no class"
                f"{'' if serious else ' and are ignored'}: {listing(map(shown, own), 5)}. "
                "Repaint them, or list them under `colours` or `ignore` in the dataset YAML.",
            )
    return meanings


def _table(draft: Draft, masks: FileCounts, totals: Counter[int], given: ClassList | None) -> Meanings:
    if given and given.colours:
        return dict(zip(given.colours, given.names, strict=True))
    solid = _solid_colours(masks, totals)
    by_name = re.search("potsdam|vaihingen|isprs|top_mosaic", masks[0][0].lower())
    by_colours = len(solid) >= 5 and {_WHITE, 0x00FFFF} <= set(solid) and totals[_BLACK] < totals.total() / 5
    if set(solid) <= _ISPRS.keys() and (by_name or by_colours) and (given is None or len(given.names) == 6):
        draft.notes.append(
            "The masks have the ISPRS colours. `colours` in the dataset YAML gives another table."
        )
        return dict(zip(_ISPRS, [*given.names, None], strict=True)) if given else dict(_ISPRS)
    names = [name for name in given.names if name != "__ignore__"] if given else []
    if len(solid) == 2 and solid[0] == _BLACK and len(names) in (1, 2):
        return dict(zip(solid, ["background", *names][-2:], strict=True))
    voc: Meanings = {voc_colour(index): name for index, name in enumerate(names[:255])} | {_VOC_VOID: None}
    if names and set(solid) <= voc.keys():
        draft.notes.append("The masks have Pascal VOC's colours, which take the class names in order.")
        return voc
    remedy = "Give `colours` in the dataset YAML, such as `colours: {road: [128, 64, 128]}`."
    if len(solid) > _MOST_FOUND_COLOURS:
        draft.error(
            masks[0][0], f"The masks have {len(solid):,} colours, so they seem to be smoothed. {remedy}"
        )
        return {}
    if given and given is not draft.usual_classes:
        draft.error(
            given.file, f"It does not say which class has which of {listing(map(shown, solid))}. {remedy}"
        )
    else:
        draft.notes.append(
            f"Each of the masks' {len(solid)} colours is a class, called by its colour. {remedy}"
        )
    return {colour: f"#{colour:06x}" for colour in solid}


def _solid_colours(masks: FileCounts, totals: Counter[int]) -> list[int]:
    """The colours that are neither specks nor a slip of a far commoner one."""
    large = {colour for _, counts in masks for colour, count in counts.items() if count > _SPECK_PIXELS}
    common = totals.most_common(32)

    def is_slip(colour: int) -> bool:
        return any(
            count > 20 * totals[colour]
            and max(other.to_bytes(3)) > 32
            and all(abs(a - b) <= 8 for a, b in zip(colour.to_bytes(3), other.to_bytes(3), strict=True))
            for other, count in common
        )

    return sorted(colour for colour in large if colour in totals and not is_slip(colour))
