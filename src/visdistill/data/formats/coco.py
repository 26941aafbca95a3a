"""COCO JSON: boxes, or polygons and run-length masks."""

from collections import Counter, defaultdict
from typing import Any

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder, split_of_annotations
from visdistill.data.finding.listed import join_listed_bands, report_unlisted
from visdistill.data.finding.split_lists import without_unions
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.shapes import Polygon, Runs, Shapes, points_of
from visdistill.data.reading.text import fold, is_set, listing, mentions, number, read_json, stated_size, tidy
from visdistill.errors import UserError
from visdistill.structures import TaskName

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    if task == "classification":
        return None
    draft = Draft("detection", "COCO")
    documents = _documents(folder, draft)
    if not documents and not draft.problems:
        return None
    annotations = [
        one for _, document in documents for one in document["annotations"] if isinstance(one, dict)
    ]
    boxes, masks = (any(one.get(key) for one in annotations) for key in ("bbox", "segmentation"))
    if task == "segmentation" and not masks:
        return None
    draft.task = task or ("segmentation" if masks and not boxes else "detection")
    if task is None and boxes and masks:
        draft.notes.append(
            "There are boxes and masks. The boxes are used. For the masks, give --task segmentation."
        )
    # Training comes first, so that its ids are the ones that predictions use.
    for file, document in sorted(documents, key=lambda pair: split_of_annotations(pair[0]) != "train"):
        with draft.reading(file.name):
            _add(draft, folder, file, document)
    join_listed_bands(draft, folder)
    if not folder.names_annotations:
        report_unlisted(draft, folder, folder.photos, "entry in the annotations")
    return draft


def _documents(folder: Folder, draft: Draft) -> list[tuple[File, dict[str, Any]]]:
    files = without_unions(folder.with_suffix(".json"))
    documents = []
    for file in [file for file in files if not file.base.startswith(_OTHER_TASKS)] or files:
        if not mentions(file.path, "file_name", "categories", "annotations") or not mentions(
            file.path, "images"
        ):
            continue
        with draft.reading(file.name):
            document = read_json(file.path)
            if isinstance(document, dict) and isinstance(document.get("images"), list):
                if "annotations" not in document and split_of_annotations(file) != "test":
                    raise UserError("It has `images` but no `annotations`. Export it again.")
                documents.append((file, document | {"annotations": list(document.get("annotations") or [])}))
    # A file of all images, kept beside the splits that were made from it, would repeat them.
    split = [(file, document) for file, document in documents if split_of_annotations(file)]
    if split and (rest := [file.name for file, _ in documents if not split_of_annotations(file)]):
        listed = {str(image.get("file_name")) for _, document in split for image in document["images"]}
        fresh = [
            (file, document)
            for file, document in documents
            if file.name in rest
            and listed.isdisjoint(str(image.get("file_name")) for image in document["images"])
        ]
        if repeats := set(rest) - {file.name for file, _ in fresh}:
            draft.notes.append(f"{listing(sorted(repeats))} repeats images of the splits, so it is not used.")
        return split + fresh
    return documents


def _add(draft: Draft, folder: Folder, file: File, document: dict[str, Any]) -> None:
    names = {_id(category["id"]): tidy(category["name"]) for category in document.get("categories", [])}
    images = {_id(image["id"]): image for image in document["images"]}
    for kind, unique in (("categories", names), ("images", images)):
        if len(unique) < len(document.get(kind, [])):
            repeated = Counter(_id(one["id"]) for one in document[kind]).most_common(1)[0][0]
            raise UserError(f"Several of its {kind} have the id {repeated}. Give each its own.")
    by_image = defaultdict(list)
    for annotation in document["annotations"]:
        with draft.reading(file.name, f"Annotation {annotation.get('id', '')}".strip()):
            for key, known in (("image_id", images), ("category_id", names)):
                if _id(annotation[key]) not in known:
                    raise UserError(f"Its {key} {annotation[key]!r} is not listed in the file. Add it there.")
            by_image[_id(annotation["image_id"])].append(annotation)
    used = {_id(one["category_id"]) for annotations in by_image.values() for one in annotations}
    # Roboflow lists the parent of all categories as one more of them.
    parents = {
        tidy(one.get("supercategory")) for one in document.get("categories", []) if _id(one["id"]) != "0"
    }
    earlier = set(map(fold, draft.classes))
    for place, id_ in enumerate(sorted(names, key=lambda id_: (len(id_), id_))):
        is_parent = (
            id_ == "0" and id_ not in used and (names[id_] in parents or "background" in names[id_].lower())
        )
        if not is_parent and fold(names[id_]) not in earlier:
            draft.classes.setdefault(names[id_], int(id_) if id_.isdecimal() else place)
    source = File(file.path, file.name, split_of_annotations(file))
    for id_, image in images.items():
        with draft.reading(file.name, f"Image {image.get('file_name', id_)}"):
            found = folder.find(str(image["file_name"]), source)
            if source.split == "test" and not document["annotations"]:
                found.split = "test"
                continue
            own = [(names[_id(one["category_id"])], one) for one in by_image[id_]]
            label = (
                _shapes(draft, own) if draft.task == "segmentation" else Objects([_box(*one) for one in own])
            )
            size = stated_size(image.get("height"), image.get("width"))
            draft.entries.append(
                Entry(found.name, found.source, label, source.split or found.split, file.name, size)
            )


def _id(value: object) -> str:
    return str(value).strip().removesuffix(".0")


def _box(name: str, annotation: dict[str, Any]) -> Box:
    if len(annotation.get("bbox") or ()) != 4:
        raise UserError(f"A {name!r} annotation has no `bbox` of x, y, width and height. Add it.")
    x, y, width, height = map(number, annotation["bbox"])
    area = number(annotation["area"]) if annotation.get("area") else None
    return Box(name, (x, y, x + width, y + height), crowd=is_set(annotation.get("iscrowd")), area=area)


def _shapes(draft: Draft, annotations: list[tuple[str, dict[str, Any]]]) -> Shapes:
    shapes: list[Polygon | Runs] = []
    # Large objects go first, so that those standing before them stay visible.
    for name, annotation in sorted(annotations, key=lambda pair: -number(pair[1].get("area") or 0)):
        code, outline = draft.code_of(name), annotation.get("segmentation")
        if not outline:
            raise UserError(
                f"A {name!r} annotation has no `segmentation`. Add it, or use the task detection."
            )
        if isinstance(outline, dict):
            shapes.append(Runs(outline["counts"], code))
        else:
            parts = outline if isinstance(outline[0], list) else [outline]
            shapes += [Polygon([points_of(part)], code) for part in parts if len(part) >= 6]
    return Shapes(shapes)
