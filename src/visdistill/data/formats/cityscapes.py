"""Cityscapes, with label ids or train ids."""

import re

from visdistill.data.draft import Draft
from visdistill.data.finding.folder import Folder
from visdistill.data.formats import mask_folders
from visdistill.structures import TaskName

_LABEL_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
_MASK = re.compile(r"_gt(fine|coarse)_label(train)?ids\.png$", re.IGNORECASE)


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    if task not in (None, "segmentation"):
        return None
    for ending in ("fine_labelids", "fine_labeltrainids", "coarse_labelids", "coarse_labeltrainids"):
        if masks := [file for file in folder.images if file.stem.lower().endswith(f"_gt{ending}")]:
            images = [file for file in folder.photos if "coarse" in ending or "train_extra/" not in file.name]
            draft = mask_folders.from_files("Cityscapes", images, masks)
            fix_classes(draft, folder)
            return draft
    return None


def fix_classes(draft: Draft, folder: Folder) -> None:
    """Gives masks that have Cityscapes' file names its 19 scored classes, unless the user maps the values."""
    matches = [_MASK.search(entry.label_file) for entry in draft.entries if entry.label_file]
    if not matches or not all(matches) or (folder.classes and folder.classes.keys):
        return
    train_ids = {bool(match[2]) for match in matches if match}
    if len(train_ids) > 1:
        draft.error(folder.settings_file, "Some masks are labelIds and others labelTrainIds. Use one kind.")
    draft.classes = dict(_LABEL_IDS)
    if True in train_ids:
        draft.layout += " (train ids)"
        draft.codes = {**dict(enumerate(_LABEL_IDS)), 255: None}
    else:
        draft.layout += " (label ids)"
        names = {id_: name for name, id_ in _LABEL_IDS.items()}
        draft.codes = {id_: names.get(id_) for id_ in (*range(34), 255)}
