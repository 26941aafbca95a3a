"""From whatever the user gives as DATA to a checked catalog."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from visdistill.data.catalog import Catalog
from visdistill.data.checking.assembly import assemble
from visdistill.data.checking.survey import survey
from visdistill.data.datasets import dataset_classes, read_datasets
from visdistill.data.draft import UNLABELLED, Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.class_files import read_class_file
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.finding.files import File, absolute, walk
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.listing import list_source
from visdistill.data.finding.outputs import without_predictions
from visdistill.data.finding.settings import Settings
from visdistill.data.finding.split_lists import apply_split_lists
from visdistill.data.formats.recognition import recognise
from visdistill.data.images import photos_in
from visdistill.data.reading.text import listing
from visdistill.errors import UserError
from visdistill.structures import TaskName


def open_data(
    source: Path | str | Any,
    *,
    task: TaskName | None = None,
    unlabelled: Path | None = None,
    memo: Path | None = None,
) -> Catalog:
    """Reads and checks every file of a data set. Faults are listed in `problems`, not raised.

    `source` is a folder, a dataset YAML, an annotation file, a `Dataset` of (image, target) pairs, or a
    mapping of split name to `Dataset`. `memo` is a file that keeps what was found in each image and mask,
    so that unchanged ones are not read again.
    """
    extra = _unlabelled_files(Path(unlabelled)) if unlabelled is not None else []
    if not isinstance(source, str | os.PathLike):
        draft = read_datasets(source, task)
        _add_unlabelled(draft, extra)
        # A Dataset need not be safe in threads, and nothing tells whether it has changed.
        surveyed = survey(draft, Settings(), None, threads=False)
        return assemble(draft, surveyed, Settings(), dataset_classes(draft, surveyed), "Dataset")
    skip = {os.path.realpath(path) for path in (unlabelled, memo and memo.parent) if path}
    folder = list_source(Path(source).expanduser(), skip)
    if memo:
        _require_apart(memo.parent, folder.root)
    draft = recognise(folder, task or folder.settings.task)
    apply_split_lists(draft, folder)
    _drop_repeats(draft)
    _note_extra_bands(draft, folder)
    _add_unlabelled(draft, [*join_bands(without_predictions(folder.unlabelled)), *extra])
    given = folder.classes or _classes_beside(folder, draft)
    surveyed = survey(draft, folder.settings, memo, threads=True)
    catalog = assemble(draft, surveyed, folder.settings, given, str(source))
    inside = f"{folder.root}{os.sep}"
    problems = [replace(problem, file=problem.file.removeprefix(inside)) for problem in catalog.problems]
    return replace(catalog, problems=sorted(dict.fromkeys(problems), key=lambda problem: problem.severity))


def _require_apart(out: Path, root: Path) -> None:
    """An output folder is passed over as data, so one that holds data would hide it from then on."""
    inside = out.is_dir() and root.resolve() in out.resolve().parents
    if inside and not (out / "config.yaml").exists() and any(file.is_image for file in walk(out)):
        raise UserError(f"--out {out} holds images of the data set. Choose a new folder.")


def _drop_repeats(draft: Draft) -> None:
    """An image that is listed twice in one split counts once, if both agree."""
    first: dict[object, Entry] = {}
    for entry in draft.entries:
        earlier = first.setdefault((entry.image, entry.split or "train"), entry)
        if earlier is not entry and earlier.label != entry.label:
            draft.error(
                entry.label_file or entry.name,
                f"{entry.name} is listed twice, with different labels (also in {earlier.label_file}). "
                "Keep one.",
            )
    if repeats := len(draft.entries) - len(first):
        draft.notes.append(f"{repeats:,} images are listed twice, and count once.")
    labelled = {entry.image for entry in first.values() if entry.split != UNLABELLED}
    draft.entries = [e for e in first.values() if e.split != UNLABELLED or e.image not in labelled]


def _note_extra_bands(draft: Draft, folder: Folder) -> None:
    if any(entry.image.bands for entry in draft.entries):
        kept = {path for file in folder.joined for path in file.source.paths}
        labels = {entry.label_file for entry in draft.entries}
        if extras := [f.name for f in folder.images if f.path not in kept and f.name not in labels]:
            draft.notes.append(
                f"Quality and preview files are no bands, and are left out: {listing(extras, 5)}."
            )


def _classes_beside(folder: Folder, draft: Draft) -> ClassList | None:
    """The classes in a file such as classes.txt, for labels that do not bring their own."""
    taken = {entry.label_file for entry in draft.entries} | draft.read_files
    if not all(map(str.isdecimal, draft.classes)):
        return None
    for file in (file for file in folder.class_files if file.name not in taken):
        with draft.reading(file.name):
            found = read_class_file(file.path)
            # A labels.csv may just as well be a table of images.
            if not any(File("", word).is_image for name in found.names[:3] for word in name.split()):
                return replace(found, file=file.name)
    return None


def _unlabelled_files(folder: Path) -> list[File]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a folder of unlabelled images.")
    return [replace(file, name=f"{Path(absolute(folder)).name}/{file.name}") for file in photos_in(folder)]


def _add_unlabelled(draft: Draft, files: list[File]) -> None:
    known = {entry.image for entry in draft.entries}
    draft.entries += [
        Entry(file.name, file.source, split=UNLABELLED) for file in files if file.source not in known
    ]
