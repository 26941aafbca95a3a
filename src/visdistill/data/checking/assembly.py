"""Putting the findings together as a catalog."""

from collections import Counter

import numpy as np

from visdistill.data import limits
from visdistill.data.catalog import Catalog, Item
from visdistill.data.checking import splitting
from visdistill.data.checking.bands import Bands, choose_bands
from visdistill.data.checking.labels import RESOLVERS, Resolved
from visdistill.data.checking.oddities import (
    CheckedImage,
    report_copies,
    report_gaps,
    report_mixed_scales,
    report_turned_labels,
)
from visdistill.data.checking.survey import Findings, Surveyed, digest_of
from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.finding.settings import Settings
from visdistill.data.items import CheckedItem
from visdistill.errors import UserError

_SMALLEST_SCENE_TO_CUT = 128
_NO_LABEL = Resolved({}, {}, "")


def assemble(
    draft: Draft, surveyed: Surveyed, settings: Settings, given: ClassList | None, source: str
) -> Catalog:
    """`source` is what problems of the whole data set are filed under."""
    bands = choose_bands(draft, [(entry, found.header) for entry, found in surveyed], settings)
    surveyed = [(entry, found) for entry, found in surveyed if _is_usable(draft, entry, found, bands)]
    labelled = [(entry, found) for entry, found in surveyed if entry.split != UNLABELLED]
    classes, labels = RESOLVERS[draft.task](draft, labelled, given or draft.usual_classes, settings.ignore)
    with draft.reading(source):
        limits.check_classes(len(classes.names))
    splits: dict[str, list[CheckedImage]] = {"train": [], "val": [], "test": []}
    for (entry, found), label in zip(labelled, labels, strict=True):
        if label.counts or draft.task != "classification":
            splits[entry.split or "train"].append(_image(entry, found, label, bands, settings))
    if splits["test"] and not any(image.label.counts for image in splits["test"]):
        draft.notes.append(
            f"The {len(splits['test']):,} test images have empty labels, so they are not used."
        )
        withheld, splits["test"] = splits["test"], []
    else:
        withheld = []
    images = [image for split in splits.values() for image in split]
    scenes = draft.task != "classification" and 2 * sum(
        image.found.header.is_scene for image in images
    ) > len(images)
    scenes = scenes if settings.scenes is None else settings.scenes
    made = bool(splits["train"]) and not splits["val"]
    items = _make_validation(draft, splits, settings, scenes) if made else {}
    report_turned_labels(draft, images, settings)
    report_mixed_scales(draft, images)
    report_copies(draft, splits)
    report_gaps(draft, splits, classes.names, source, cut=bool(items))
    others = [_image(e, found, _NO_LABEL, bands, settings) for e, found in surveyed if e.split == UNLABELLED]
    counts = Counter[int]()
    for image in images:
        counts.update(image.label.counts)
    mean, std = _statistics(splits["train"] or images, len(bands.names))
    return Catalog(
        task=draft.task,
        layout=draft.layout,
        classes=classes.names,
        bands=bands.names,
        stored_bands=bands.stored,
        nodata=settings.nodata,
        splits={
            **{name: [i.item for i in split] for name, split in splits.items() if split or name != "test"},
            **items,
        },
        unlabelled=_not_scored(draft, others, [*splits["val"], *splits["test"], *withheld]),
        mean=mean,
        std=std,
        eight_bit=bands.eight_bit,
        scenes=scenes,
        class_counts={name: counts[index] for index, name in enumerate(classes.names)},
        class_ids=classes.ids,
        problems=draft.problems,
        notes=draft.notes,
        made_validation=made and bool(items or splits["val"]),
    )


def _is_usable(draft: Draft, entry: Entry, found: Findings, bands: Bands) -> bool:
    header = found.header
    # A wholly transparent tile of an orthophoto looks like one with a further, empty band.
    if not found.pixels or (
        header.is_scene and len(header.bands) == len(bands.stored) + 1 and not any(found.sums)
    ):
        draft.warn(entry.name, "It holds nothing but nodata, so it is left out.")
        return False
    try:
        bands.channels(header)
    except UserError as error:
        if entry.split == UNLABELLED:
            draft.warn(entry.name, f"{error} Until then it is left out.")
        else:
            draft.error(entry.name, str(error))
        return False
    return True


def _image(entry: Entry, found: Findings, label: Resolved, bands: Bands, settings: Settings) -> CheckedImage:
    channels = bands.channels(found.header)
    fingerprint = digest_of(found.image_digest, found.pixels, channels, label.digest)
    reading = (channels, settings.nodata, found.label_orientation, label.indices)
    return CheckedImage(
        CheckedItem(entry.name, found.header.size, fingerprint, entry, found.header, *reading), found, label
    )


def _make_validation(
    draft: Draft, splits: dict[str, list[CheckedImage]], settings: Settings, scenes: bool
) -> dict[str, list[Item]]:
    """Moves training images to validation. A single scene is cut instead, and its parts are returned."""
    images = splits["train"]
    if len(images) == 1 and scenes and max(images[0].item.size) >= _SMALLEST_SCENE_TO_CUT:
        train, val = splitting.split_by_area(images[0].item)
        draft.notes.append(
            f"There is no validation split, so a strip of {splitting.SHARE:.0%} of the scene is held out."
        )
        return {"train": [train], "val": [val]}
    candidates = []
    for image in images:
        name, stratum = image.item.name, 0
        if draft.task == "classification":
            name, stratum = (
                f"/{name}".replace(f"/{image.item.entry.label}/", "/", 1)[1:],
                min(image.label.counts),
            )
        found = image.found
        candidates.append(
            splitting.Candidate(
                name, found.header, found.image_digest, frozenset(image.label.counts), stratum
            )
        )
    held, how = splitting.hold_out(candidates, settings.groups)
    splits["train"] = [image for index, image in enumerate(images) if index not in held]
    splits["val"] = [image for index, image in enumerate(images) if index in held]
    if held:
        draft.notes.append(
            f"There is no validation split, so {len(held):,} of {len(images):,} images are held out, the "
            "same ones "
            f"every time, {how}. `val` or `groups` in the dataset YAML changes that."
        )
    return {}


def _not_scored(draft: Draft, unlabelled: list[CheckedImage], scored: list[CheckedImage]) -> list[Item]:
    digests = {image.found.image_digest for image in scored}
    kept: list[Item] = [image.item for image in unlabelled if image.found.image_digest not in digests]
    if copies := len(unlabelled) - len(kept):
        draft.notes.append(
            f"{copies:,} unlabelled images are copies of validation or test images, and are not used."
        )
    return kept


def _statistics(images: list[CheckedImage], bands: int) -> tuple[list[float], list[float]]:
    totals = np.zeros((2, bands))
    for image in images:
        totals += np.array([image.found.sums, image.found.squares])[:, image.item.channels]
    mean, square = totals / max(1, sum(image.found.pixels for image in images))
    std = np.sqrt((square - mean**2).clip(min=0))
    # A constant band must not be divided by zero, or by rounding noise.
    return mean.tolist(), np.where(std > 1e-6 * np.abs(mean), std, 1.0).tolist()
