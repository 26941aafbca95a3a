"""A folder of images for each class."""

from pathlib import Path

from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.files import File, shared_depth
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import plain_words, split_named
from visdistill.data.reading.text import natural, tidy
from visdistill.structures import TaskName

_NOT_CLASSES = {"images", "image", "imgs", "img", "jpegimages"}


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    if task not in (None, "classification") or folder.names_annotations:
        return None
    draft = Draft("classification", "class folders")
    placed = _place(_scenes(folder.images))
    names = {tidy(below[0]) for _, _, below in placed if below}
    if not names or (task is None and (len(names) < 2 or {*map(str.lower, names)} & _NOT_CLASSES)):
        return None
    unsorted_tests = 0
    for file, split, below in placed:
        if below:
            draft.entries.append(Entry(file.name, file.source, tidy(below[0]), split))
        elif split == "test":
            unsorted_tests += 1
        elif split == "val":
            draft.warn(file.name, "It is in no class folder, so it is left out. Move it into one.")
        else:
            draft.warn(file.name, "It is in no class folder, so it counts as unlabelled. Move it into one.")
            draft.entries.append(Entry(file.name, file.source, split=UNLABELLED))
    if unsorted_tests:
        draft.notes.append(f"{unsorted_tests:,} test images are in no class folder, so they are not used.")
    trained = sorted({str(e.label) for e in draft.entries if e.split in (None, "train")}, key=natural)
    if not all(name.isdecimal() for name in trained):
        draft.classes = {name: index for index, name in enumerate(trained)}
    return draft


def _scenes(files: list[File]) -> list[File]:
    """Joins band files, unless that would merge classes such as `red` and `green`, or empty their folders."""
    scenes = join_bands(files)
    before, after = ({file.folder for file in own} for own in (files, scenes))
    return (
        scenes if len(after) > 1 and all(split_named(Path(f).name) is None for f in after - before) else files
    )


def _place(files: list[File]) -> list[tuple[File, str | None, list[str]]]:
    """Each image with its split and its folders from the class folder down."""
    parts = {folder: folder.split("/") if folder else [] for folder in {file.folder for file in files}}
    if any(file.role for file in files):
        splits = {file.folder: file.split for file in files}
    else:
        splits = _take_out_splits(parts)
    innermost = {(splits[folder], own[-1]) for folder, own in parts.items() if own}
    for split in set(splits.values()):
        own = [folder for folder in parts if splits[folder] == split and parts[folder]]
        depth = shared_depth(parts[folder] for folder in own)
        # With one class in a split, its folder is shared too, but it is no mere wrapper.
        if own and all(len(parts[folder]) == depth for folder in own):
            last = parts[own[0]][-1]
            elsewhere = any(name == last and other != split for other, name in innermost)
            depth -= last.lower() not in _NOT_CLASSES and (
                elsewhere or (split != "test" and bool(plain_words(last)))
            )
        for folder in own:
            parts[folder] = parts[folder][depth:]
    return [(file, splits[file.folder], parts[file.folder]) for file in files]


def _take_out_splits(parts: dict[str, list[str]]) -> dict[str, str | None]:
    """Finds the level at which folders are splits. Among `bus` and `car`, a folder `train` is a class."""
    splits: dict[str, str | None] = dict.fromkeys(parts)
    for level in range(max(map(len, parts.values()), default=0)):
        names = {own[level] for own in parts.values() if len(own) > level}
        found = {split_named(name) for name in names}
        nested = all(len(own) > level + 1 for own in parts.values() if own[level : level + 1] == ["train"])
        if None not in found or (({"train", "val"} <= found or {"train", "test"} <= found) and nested):
            for folder, own in parts.items():
                if len(own) > level:
                    # Other folders beside the splits, such as `pred`, are not to be trained on.
                    splits[folder] = split_named(own[level]) or "test"
                    parts[folder] = own[:level] + own[level + 1 :] if split_named(own[level]) else []
            break
    return splits
