"""Faults that show only in the data set as a whole."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from visdistill.data.checking.labels import Resolved
from visdistill.data.checking.survey import Findings
from visdistill.data.draft import Draft
from visdistill.data.finding.settings import Settings
from visdistill.data.items import CheckedItem
from visdistill.data.reading.text import listing


@dataclass(frozen=True, slots=True)
class CheckedImage:
    item: CheckedItem
    found: Findings
    label: Resolved


def report_turned_labels(draft: Draft, images: list[CheckedImage], settings: Settings) -> None:
    rotated = [image for image in images if image.found.header.orientation > 1]
    turned = [image for image in rotated if image.found.label_orientation > 1]
    if rotated:
        draft.notes.append(f"{len(rotated):,} images are turned upright, as their EXIF orientation says.")
    for image in rotated if turned and settings.labels_on == "upright" else []:
        if image.found.label_orientation > 1:
            draft.warn(
                image.item.name, "Its label has the size from before the EXIF rotation, so it is turned too."
            )
        elif image.found.header.orientation < 5 or len(set(image.item.size)) == 1:
            draft.error(
                image.item.name,
                "Its size cannot show whether its label was made before the EXIF rotation, as that of "
                f"{turned[0].item.name} was. If so, write `labels_on: stored` in the dataset YAML.",
            )


def report_mixed_scales(draft: Draft, images: list[CheckedImage]) -> None:
    """Reflectances from 0 to 1 among integers up to 10,000 would look black."""
    floats, integers = ([i for i in images if i.found.header.floating == kind] for kind in (True, False))
    if floats and integers:
        small, large = (
            median(sum(i.found.squares) / i.found.pixels for i in own) ** 0.5 for own in (floats, integers)
        )
        if large > 100 * small:
            draft.error(
                min(floats, integers, key=len)[0].item.name,
                f"{len(floats):,} images hold floats near {small:.2g}, and {len(integers):,} hold integers "
                f"near {large:.0f}. Save all on one scale.",
            )


def report_copies(draft: Draft, splits: dict[str, list[CheckedImage]]) -> None:
    trained = {image.found.image_digest: image.item.name for image in splits["train"]}
    for split in ("val", "test"):
        for image in splits[split]:
            if twin := trained.get(image.found.image_digest):
                draft.warn(
                    image.item.name,
                    f"This {split} image is the same as the training image {twin}. "
                    "The duplicate inflates the score: remove one of them.",
                )


def report_gaps(
    draft: Draft, splits: dict[str, list[CheckedImage]], names: list[str], source: str, cut: bool
) -> None:
    present: dict[str, set[int]] = defaultdict(set)
    for split, images in splits.items():
        for image in images:
            present[split].update(image.label.counts)
    anywhere = set().union(*present.values())
    if not anywhere:
        draft.error(source, "No image has a usable label. Add labels, or mend the other problems.")
        return
    if len(names) < 2 and draft.task != "detection":
        draft.error(
            source, f"There is only the class {names[0]!r}, and nothing to tell it from. Add another."
        )
    elif len(anywhere) < 2 and draft.task != "detection":
        draft.warn(source, f"Only the class {names[min(anywhere)]!r} occurs. Check `classes` and `ignore`.")
    if not splits["train"]:
        draft.warn(source, "There are no training images, so this data serves for evaluation only.")
        return
    if not splits["val"] and not cut:
        draft.warn(
            source,
            "There are too few images or groups to hold any out for validation. Add more, to train.",
        )
    if absent := [name for index, name in enumerate(names) if index not in present["train"]]:
        draft.warn(source, f"No training image has {_named(absent)}, which therefore cannot be learned.")
    if splits["val"] and (unscored := [names[index] for index in sorted(present["train"] - present["val"])]):
        draft.notes.append(f"No validation image has {_named(unscored)}, which therefore cannot be scored.")


def _named(classes: list[str]) -> str:
    return f"the class{'es' * (len(classes) > 1)} {listing(map(repr, classes))}"
