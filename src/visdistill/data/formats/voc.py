"""Pascal VOC: masks in SegmentationClass, or an XML file of boxes for each image."""

import re
from xml.etree import ElementTree

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.pairing import pair_annotations, pair_by_reference, report_singles, scenes_for
from visdistill.data.formats import mask_folders
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.text import head, is_set, number, stated_size, tidy
from visdistill.errors import UserError
from visdistill.structures import TaskName

_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_MASK_FOLDERS = ("segmentationclassaug", "segmentationclass", "segmentationclasspng", "segmentationclassraw")


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    masks = _masks(folder) if task in (None, "segmentation") else []
    documents = [file for file in folder.with_suffix(".xml") if not file.stem.endswith(".aux")]
    if task not in (None, "detection") or not any(_is_voc(file) for file in documents):
        documents = []
    if masks and len(masks) >= len(documents):
        images = scenes_for(folder.photos, masks)
        draft = mask_folders.from_files(
            "Pascal VOC", images, masks, all_labelled=len(images) < 2 * len(masks)
        )
        # Many sets borrow the layout, but only VOC's own images have its classes.
        if all(re.fullmatch(r"20[01][0-9]_[0-9]{6}", file.stem) for file in masks):
            draft.usual_classes = ClassList("Pascal VOC", _CLASSES.split())
        if documents:
            draft.notes.append(
                "There are masks and boxes. The masks are used. For the boxes, give --task detection."
            )
        return draft
    return _read_boxes(folder, documents) if documents else None


def _masks(folder: Folder) -> list[File]:
    if folder.names_annotations or any(file.role == "labels" for file in folder.images):
        return []
    for name in _MASK_FOLDERS:
        if masks := [file for file in folder.images if name in file.folder.lower().split("/")]:
            return masks
    return []


def _is_voc(file: File) -> bool:
    return bool(re.search(r"<(\w+:)?annotation[\s>/]", head(file.path), re.IGNORECASE))


def _read_boxes(folder: Folder, documents: list[File]) -> Draft:
    draft = Draft("detection", "Pascal VOC XML")
    pairs, images, others = pair_annotations(folder, documents)
    others = [file for file in others if _is_voc(file)]
    more, images, others = pair_by_reference(
        folder, images, others, lambda file: _parse(file).findtext("filename")
    )
    found = []
    for image, file in [*pairs, *more]:
        with draft.reading(file.name):
            root = _parse(file)
            size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
            entry = Entry(image.name, image.source, None, image.split or file.split, file.name, size)
            found.append((entry, [_box(element) for element in root.iter("object")]))
    # VOC numbers pixels from 1 and includes both ends. Tools that write 0 or fractions do not.
    from_one = all(
        value >= 1 and value.is_integer() for _, boxes in found for box in boxes for value in box.xyxy
    )
    for entry, boxes in found:
        entry.label = Objects([_from_zero(box) for box in boxes] if from_one else boxes)
        draft.entries.append(entry)
    if not folder.names_annotations:
        report_singles(draft, images, others, "XML file")
    return draft


def _parse(file: File) -> ElementTree.Element:
    try:
        root = ElementTree.parse(file.path).getroot()
    except ElementTree.ParseError as error:
        raise UserError(f"It is not valid XML ({error}). Save it as UTF-8, or export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _box(element: ElementTree.Element) -> Box:
    name = tidy(element.findtext("name") or "")
    corners = [element.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    if not name or not all(corners):
        raise UserError("An object lacks its `name`, or a `bndbox` with xmin, ymin, xmax and ymax. Add it.")
    x0, y0, x1, y1 = map(number, corners)
    return Box(name, (x0, y0, x1, y1), difficult=is_set(element.findtext("difficult")))


def _from_zero(box: Box) -> Box:
    x0, y0, x1, y1 = box.xyxy
    return box._replace(xyxy=(x0 - 1, y0 - 1, x1, y1)) if x1 > x0 and y1 > y0 else box
