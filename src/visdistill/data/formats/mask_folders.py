"""Images and masks that are named alike, in folders of their own or side by side."""

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import folder_holds_masks, stem_names_a_mask
from visdistill.data.finding.pairing import pair, report_singles
from visdistill.data.reading.masks import MaskFile
from visdistill.structures import TaskName


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    if task not in (None, "segmentation"):
        return None
    images, masks = _images_and_masks(folder.images)
    pairs = len(pair(images, masks)[0]) if masks else 0
    joined = join_bands(images)
    if len(joined) < len(images) and pairs <= len(joined):
        images = joined
    draft = from_files("image and mask folders", images, masks)
    if len(joined) == len(images) and any(file.band_files for file in images):
        draft.layout += ", one file a band"
    in_named_folders = {folder_holds_masks(file.folder) for file in (*images, *masks)} >= {True, False}
    # A few photos of face masks or of targets do not make a segmentation set.
    labelled = sum(entry.label is not None for entry in draft.entries)
    if not masks or not images or not (in_named_folders or labelled > len(masks) / 2):
        return None
    return draft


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
    """Tries the user's word, folder names, file names, and last JPEGs beside PNGs of the same name."""
    tests = [
        lambda file: file.role == "labels",
        lambda file: bool(folder_holds_masks(file.folder)),
        lambda file: stem_names_a_mask(file.stem),
        lambda file: file.suffix == ".png",
    ]
    for is_mask in tests:
        masks, images = (
            [file for file in files if is_mask(file)],
            [file for file in files if not is_mask(file)],
        )
        if is_mask is tests[-1]:
            beside = {(file.folder, file.stem) for file in images}
            if not all((file.folder, file.stem) in beside for file in masks) or len(masks) <= len(images) / 2:
                break
        if masks and images:
            return images, masks
    return files, []
