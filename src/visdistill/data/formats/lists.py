"""Text files with an image on each line, followed by its mask or its class."""

import re

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder, split_of_annotations
from visdistill.data.finding.listed import join_listed_bands, report_unlisted
from visdistill.data.finding.naming import IMAGE_SUFFIXES, split_named
from visdistill.data.finding.split_lists import without_unions
from visdistill.data.formats.cityscapes import fix_classes
from visdistill.data.reading.masks import MaskFile
from visdistill.data.reading.text import head, read_lines, tidy
from visdistill.errors import UserError
from visdistill.structures import TaskName

_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
_LINE = re.compile(rf"""["']?(.+?{_SUFFIX})["']?(?:[\s,;|]+(.*))?""", re.IGNORECASE)
_TWO_COLUMNS = re.compile(rf"""{_SUFFIX}["']?[ \t,;|\xa0]+[^\s,;|]""", re.IGNORECASE)


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    named = [
        file
        for file in folder.lists
        if file.named
        or file.suffix == ".lst"
        or split_named(file.stem)
        or file.stem.lower() in ("list", "labels")
    ]
    if not (files := [file for file in named if _TWO_COLUMNS.search(head(file.path))]):
        return None
    with_masks = any(
        len(re.findall(_SUFFIX, line, re.IGNORECASE)) > 1 for line in head(files[0].path).splitlines()
    )
    draft = Draft("segmentation" if with_masks else "classification", "list files")
    if task not in (None, draft.task):
        return None
    for file in without_unions(files):
        with draft.reading(file.name):
            _add(draft, folder, File(file.path, file.name, split_of_annotations(file)))
    join_listed_bands(draft, folder)
    if with_masks:
        fix_classes(draft, folder)
    elif not any(file.named for file in files):
        report_unlisted(draft, folder, folder.images, "line in the lists")
    return draft


def _add(draft: Draft, folder: Folder, file: File) -> None:
    draft.read_files.add(file.name)
    started = False
    for number, line in read_lines(file.path):
        match = _LINE.fullmatch(line.strip(",;"))
        # What comes before the first image is a title or the columns' names.
        if not (match or started) or not line.strip(",;"):
            continue
        started = True
        with draft.reading(file.name, f"Line {number}"):
            if not match or not match[2]:
                raise UserError(
                    f"{line!r} is not an image followed by its label. Correct or remove the line."
                )
            image = folder.find(match[1], file)
            split = file.split or image.split
            if draft.task == "classification":
                draft.entries.append(
                    Entry(image.name, image.source, tidy(match[2].strip("\"'")), split, file.name)
                )
            elif second := _LINE.fullmatch(match[2]):
                draft.entries.append(masked(image, folder.find(second[1], file, mask=True), split))
            else:
                raise UserError(f"{match[2]!r} is not a mask file. Correct the line.")


def masked(image: File, mask: File, split: str | None) -> Entry:
    if mask.path == image.path:
        raise UserError(
            f"Its image and its mask are both {image.name}. Add the missing one, or write their folders."
        )
    if image.looks_like_mask and not mask.looks_like_mask:
        image, mask = mask, image
    return Entry(image.name, image.source, MaskFile(mask.path), split, mask.name)
