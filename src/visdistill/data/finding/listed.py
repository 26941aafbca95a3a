"""The images that a table, a list or a COCO file names, and those that it leaves out."""

from visdistill.data.draft import Draft
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.pairing import report_singles
from visdistill.data.reading.objects import Objects


def join_listed_bands(draft: Draft, folder: Folder) -> None:
    """One band's file stands for its whole scene. Files that are each listed are no bands."""
    entries = [e for e in draft.entries if not e.image.bands and e.image.paths[0] in folder.scene_of]
    paths = {entry.image.paths[0] for entry in entries}
    if len({folder.scene_of[path].path for path in paths}) < len(paths):
        return
    for entry in entries:
        if isinstance(entry.label, Objects) and not entry.stated_size:
            # Boxes in the pixels of a coarse band would not fit the scene's grid.
            with draft.reading(entry.name):
                entry.stated_size = entry.image.header().size
        scene = folder.scene_of[entry.image.paths[0]]
        entry.name, entry.image = scene.name, scene.source


def report_unlisted(draft: Draft, folder: Folder, images: list[File], kind: str) -> None:
    """Names the images that no annotation file mentions. After a fault in one, they would be mere noise."""
    if any(problem.severity == "error" for problem in draft.problems):
        return
    if any(entry.image.bands for entry in draft.entries):
        for file in images:
            # A file that is listed without a label keeps its whole scene out of training.
            if file.split in ("val", "test") and file.path in folder.scene_of:
                folder.scene_of[file.path].split = file.split
        paths = {file.path for file in images}
        images = [file for file in folder.joined if file.path in paths]
    listed = {name for entry in draft.entries for name in (entry.name, entry.label_file)}
    report_singles(draft, [file for file in images if file.name not in listed], [], kind)
