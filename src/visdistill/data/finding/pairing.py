"""Matching images with the label files that are named after them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache

from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.naming import core_words, plain_words, split_of_folder
from visdistill.data.reading.header import FileError, blaming
from visdistill.data.reading.text import fold, listing

Key = Callable[[File, bool], Hashable]


@lru_cache(maxsize=4096)
def place_of(folder: str) -> tuple[str, ...]:
    """The words of a folder path that an image's and its label's have in common."""
    return tuple(word for part in folder.split("/") for word in plain_words(part))


def _core(file: File, is_label: bool) -> tuple[str, ...]:
    return core_words(file.stem, of_label=is_label)


def _without_tile(file: File, is_label: bool) -> tuple[str, ...]:
    core = _core(file, is_label)
    return tuple(word.lstrip("0") for word in core if word not in ("tile", "frame", "scene", "patch"))


def _whole_path(file: File, is_label: bool) -> tuple[str, ...]:
    """The same for a scene `a`, whose bands fill a folder, and for `a/mask.tif`."""
    named_by_folder = file.stem == file.folder.rpartition("/")[2]
    return place_of(file.folder) + (() if named_by_folder else _core(file, is_label))


# From the strictest to the loosest. Each is tried on the files that are still single.
_KEYS: list[Key] = [
    lambda file, _: (file.split, place_of(file.folder), file.stem),
    lambda file, is_label: (file.split, place_of(file.folder), _core(file, is_label)),
    lambda file, is_label: (split_of_folder(file.folder), place_of(file.folder), _core(file, is_label)),
    lambda file, _: (file.split, fold(file.stem)),
    lambda file, is_label: (file.folder.rpartition("/")[2], _core(file, is_label)),
    lambda file, is_label: (file.split, _core(file, is_label)),
    lambda file, is_label: _core(file, is_label),
    lambda file, is_label: (file.split, place_of(file.folder), _without_tile(file, is_label)),
    lambda file, is_label: (file.split, _whole_path(file, is_label)),
]


def pair(images: list[File], labels: list[File]) -> tuple[list[tuple[File, File]], list[File], list[File]]:
    """The pairs in the images' order, the images without a label, and the labels without an image."""
    # One scene and one label raster belong together, whatever their names. Their grids are compared later.
    if len(images) == len(labels) == 1 and labels[0].suffix in (".tif", ".tiff"):
        return [(images[0], labels[0])], [], []
    found: dict[str, File] = {}
    single_images, single_labels = images, labels
    image_places, label_places = ({place_of(file.folder) for file in files} for files in (images, labels))
    for key in _KEYS:
        if not single_images or not single_labels:
            break
        groups: dict[Hashable, tuple[list[File], list[File]]] = defaultdict(lambda: ([], []))
        for is_label, files in ((False, single_images), (True, single_labels)):
            for file in files:
                groups[key(file, is_label)][is_label].append(file)
        for own_images, own_labels in groups.values():
            if len(own_images) == len(own_labels) == 1:
                image, label = own_images[0], own_labels[0]
                here, there = place_of(image.folder), place_of(label.folder)
                # Names repeat from one split or video to the next, and those are never partners.
                elsewhere = here != there and here in label_places and there in image_places
                if not elsewhere and _may_share_split(image, label):
                    found[image.path] = label
        taken = {label.path for label in found.values()}
        single_images = [file for file in single_images if file.path not in found]
        single_labels = [file for file in single_labels if file.path not in taken]
    return [(file, found[file.path]) for file in images if file.path in found], single_images, single_labels


def scenes_for(images: list[File], labels: list[File]) -> list[File]:
    """Joins band files. Files that each have a label of their own are no bands, whatever their names."""
    joined = join_bands(images)
    return joined if len(joined) < len(images) and len(pair(images, labels)[0]) <= len(joined) else images


def pair_annotations(
    folder: Folder, labels: list[File]
) -> tuple[list[tuple[File, File]], list[File], list[File]]:
    """Like `pair`, for a folder's images and annotation files that are named after them."""
    pairs, images, single = pair(scenes_for(folder.photos, labels), labels)
    # A folder such as `with_mask` holds photos, if most of its files have an annotation to themselves.
    photos = {file.path for file in folder.photos}
    others = [file for file in folder.images if file.path not in photos and file.role != "labels"]
    annotated = Counter(image.folder for image, _ in pair(others, single)[0])
    sizes = Counter(file.folder for file in others)
    if more := [file for file in others if 2 * annotated[file.folder] >= sizes[file.folder]]:
        return pair(scenes_for([*folder.photos, *more], labels), labels)
    return pairs, images, single


def _may_share_split(image: File, label: File) -> bool:
    by_name = split_of_folder(image.folder) == split_of_folder(label.folder) and not label.role
    return by_name or image.split == label.split or None in (image.split, label.split)


def pair_by_reference(
    folder: Folder, images: list[File], labels: list[File], reference: Callable[[File], str | None]
) -> tuple[list[tuple[File, File]], list[File], list[File]]:
    """Like `pair`, for label files that say inside which image they belong to."""
    free, pairs, single = {file.path: file for file in images}, [], []
    for label in labels:
        image = None
        with suppress(FileError), blaming(label.name):
            image = free.pop(folder.find(reference(label) or "", label).path, None)
        if image:
            pairs.append((image, label))
        else:
            single.append(label)
    return pairs, list(free.values()), single


def report_singles(draft: Draft, images: list[File], labels: list[File], kind: str) -> None:
    """Names the files that have no partner. Training images among labelled ones are kept, as unlabelled."""
    rivals, strangers = defaultdict(list), defaultdict(list)
    for label in labels:
        rivals[label.split, _core(label, True)].append(label.name)
    labelled = [entry for entry in draft.entries if entry.split != UNLABELLED]
    folders = {entry.name.rpartition("/")[0] for entry in labelled}
    tests = [file for file in images if file.split == "test"]
    if tests and all(entry.split != "test" for entry in labelled):
        draft.notes.append(f"The {len(tests):,} test images have no labels, so they are not used.")
        images = [file for file in images if file.split != "test"]
    for file in images:
        if names := rivals.get((file.split, _core(file, False))):
            draft.error(
                file.name,
                f"It cannot be matched one to one with {listing(names, 3)}. In the dataset YAML, name the "
                "right folders with `images` and `labels`, or the others with `exclude`.",
            )
        elif file.folder not in folders:
            # These may be overlays or depth maps, of validation images too.
            strangers[file.folder].append(file)
        elif file.split in (None, "train"):
            draft.warn(file.name, f"It has no {kind}, so it counts as unlabelled. Add one to use it fully.")
            draft.entries.append(Entry(file.name, file.source, split=UNLABELLED))
        else:
            draft.warn(file.name, f"It has no {kind}, so it is left out. Add one to score it.")
    for files in strangers.values():
        draft.warn(
            files[0].name,
            f"No image in its folder has a {kind}, so {listing((file.base for file in files), 5)} are "
            "left out. "
            "To learn from them, name the folder as `unlabelled` in the dataset YAML.",
        )
    for file in labels:
        draft.warn(
            file.name, f"This {kind} has no image, so it is not used. Add the image, or name them alike."
        )
