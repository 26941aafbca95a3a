"""Images and masks that are named alike, in folders of their own or side by side."""

from collections.abc import Callable
from itertools import compress
from operator import not_

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import folder_holds_masks, stem_names_a_mask
from visdistill.data.finding.pairing import pair, report_singles, scenes_for
from visdistill.data.reading.masks import MaskFile
from visdistill.structures import TaskName


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    if task not in (None, "segmentation") or folder.names_annotations:
        return None
    images, masks = _images_and_masks(folder.images)
    if not masks:
        return None
    scenes = scenes_for(images, masks)
    draft = from_files(
        "image and mask folders" + ", one file a band" * (len(scenes) < len(images)), scenes, masks
    )
    if (
        task
        or masks[0].role == "labels"
        or {folder_holds_masks(f.folder) for f in folder.images} >= {True, False}
    ):
        return draft
    # Photos of face masks or of targets, in a folder of that name, are a class.
    paired = sum(entry.label is not None for entry in draft.entries)
    photos = all(file.suffix in (".jpg", ".jpeg") and not stem_names_a_mask(file.stem) for file in masks)
    return draft if paired > len(masks) / 2 and not photos else None


def from_files(layout: str, images: list[File], masks: list[File], *, all_labelled: bool = True) -> Draft:
    """Unless `all_labelled`, images without a mask are usual in this layout, and are left out."""
    pairs, single_images, single_masks = pair(images, masks)
    draft = Draft("segmentation", layout)
    for image, mask in pairs:
        draft.entries.append(
            Entry(image.name, image.source, MaskFile(mask.path), image.split or mask.split, mask.name)
        )
    if single_images and not all_labelled:
        draft.notes.append(f"{len(single_images):,} images have no mask, so they are not used.")
    report_singles(draft, single_images if all_labelled else [], single_masks, "mask")
    return draft


def _images_and_masks(files: list[File]) -> tuple[list[File], list[File]]:
    """Goes by the user's word, folder names, file names, or last by PNGs beside images of their name."""
    others = {(file.folder, file.stem) for file in files if file.suffix != ".png"}
    twins = {file.path for file in files if file.suffix == ".png" and (file.folder, file.stem) in others}
    tests: list[Callable[[File], bool]] = [
        lambda file: file.role == "labels",
        lambda file: bool(folder_holds_masks(file.folder)),
        lambda file: stem_names_a_mask(file.stem),
        lambda file: file.path in twins and len(twins) > len(files) / 3,
    ]
    for is_mask in tests:
        flags = [is_mask(file) for file in files]
        if any(flags) and not all(flags):
            return list(compress(files, map(not_, flags))), list(compress(files, flags))
    return files, []
