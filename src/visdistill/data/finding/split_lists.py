"""Splits that are given as lists of images: VOC's ImageSets, or a train.txt and a val.txt."""

import re

from visdistill.data.draft import UNLABELLED, Draft
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder, split_of_annotations
from visdistill.data.finding.naming import plain_words, split_named, words
from visdistill.data.reading.text import listing, read_lines
from visdistill.errors import UserError


def without_unions(files: list[File]) -> list[File]:
    """Leaves out a `trainval` file where there is a `train` file too."""
    unions = [
        file for file in files if "trainval" in words(file.stem) or {"train", "val"} <= {*words(file.stem)}
    ]
    parts = [file for file in files if file not in unions]
    return parts if any(split_of_annotations(file) == "train" for file in parts) else files


def apply_split_lists(draft: Draft, folder: Folder) -> None:
    files = _lists(draft, folder)
    listed: dict[str, set[str]] = {}
    for file in files:
        source = File(file.path, file.name, split_of_annotations(file) or "train")
        listed.setdefault(str(source.split), set()).update(_images_in(draft, folder, source))
    if not any(listed.values()):
        return
    train, val = listed.get("train", set()), listed.get("val", set())
    if train and train <= val:
        draft.notes.append("The validation list holds every training image, so it is not used.")
        del listed["val"]
    kept, unlisted = [], []
    for entry in draft.entries:
        splits = [
            split
            for split in ("val", "test", "train")
            if listed.get(split, set()).intersection(entry.image.paths)
        ]
        if (
            len(splits) > 1
            and "train" in splits
            and not any("trainval" in words(file.stem) for file in files)
        ):
            draft.warn(
                entry.name, f"The same image is in the train and {splits[0]} lists. It is not trained on."
            )
        if entry.split == UNLABELLED:
            kept += [entry] if splits in ([], ["train"]) else []
        elif (
            splits
            or not (train or any(file.role == "labels" for file in files))
            or entry.split not in (None, *listed)
        ):
            entry.split = splits[0] if splits else entry.split
            kept.append(entry)
        else:
            unlisted.append(entry.name)
    draft.entries = kept
    draft.notes.append(f"The splits follow {listing(file.name for file in files)}.")
    if unlisted:
        draft.warn(
            unlisted[0],
            f"{len(unlisted):,} images are in no list, so they are left out: {listing(unlisted, 5)}.",
        )


def _lists(draft: Draft, folder: Folder) -> list[File]:
    taken = {entry.label_file for entry in draft.entries} | draft.read_files
    files = [file for file in folder.lists if file.name not in taken]
    files = [
        file
        for file in files
        if file.named or (split_named(file.stem) and plain_words(file.stem) in ((), ("list",)))
    ]
    own_kind = "imagesets/segmentation" if draft.task == "segmentation" else "imagesets/main"
    return without_unions([file for file in files if file.folder.lower().endswith(own_kind)] or files)


def _images_in(draft: Draft, folder: Folder, file: File) -> set[str]:
    paths, faults = set(), []
    with draft.reading(file.name):
        for number, line in read_lines(file.path):
            name = line.strip("\"',;")
            if not folder.has_image(name):
                # Numbers may follow the name, as in Oxford Pets' `Bengal_1 6 1 2`.
                name = re.sub(r"(\s+-?[0-9]+)+$", "", name)
            try:
                paths.add(folder.find(name, file).path)
            except UserError as error:
                faults.append(f"Line {number}: {error}")
    if not paths and file.split != "test":
        cause = faults[0] if faults else "Fill it or remove it."
        draft.error(file.name, f"It lists no image of this data set. {cause}")
    elif paths:
        for fault in faults:
            draft.warn(file.name, fault)
    return paths
