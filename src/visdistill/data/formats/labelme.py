"""LabelMe: a JSON file of shapes for each image."""

import math
from collections import Counter
from typing import Any

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.folder import Folder
from visdistill.data.finding.pairing import pair_annotations, pair_by_reference, report_singles
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.shapes import Polygon, Ring, Shapes, bounds_of
from visdistill.data.reading.text import listing, mentions, number, read_json, stated_size, tidy
from visdistill.errors import UserError
from visdistill.structures import TaskName

_CIRCLE_CORNERS = 64


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    documents = folder.with_suffix(".json")
    if task == "classification" or not any(mentions(file.path, "shapes") for file in documents):
        return None
    draft = Draft(task or "segmentation", "LabelMe")
    pairs, images, others = pair_annotations(folder, documents)
    others = [file for file in others if mentions(file.path, "shapes")]
    more, images, others = pair_by_reference(
        folder, images, others, lambda file: read_json(file.path)["imagePath"]
    )
    found, kinds = [], set()
    for image, file in [*pairs, *more]:
        with draft.reading(file.name):
            document = read_json(file.path)
            outlines = [(tidy(shape["label"]), _outline(shape)) for shape in document["shapes"]]
            own = [shape.get("shape_type") or "polygon" for shape in document["shapes"]]
            if flat := Counter(kind for kind, (_, ring) in zip(own, outlines, strict=True) if not ring):
                counts = listing(f"{count} of type {kind}" for kind, count in flat.items())
                draft.warn(
                    file.name, f"Shapes without an area are left out: {counts}. Draw them as polygons."
                )
            kinds |= set(own) - set(flat)
            size = stated_size(document.get("imageHeight"), document.get("imageWidth"))
            entry = Entry(image.name, image.source, None, image.split or file.split, file.name, size)
            found.append((entry, [(name, ring) for name, ring in outlines if ring]))
    if task is None and kinds == {"rectangle"}:
        draft.task = "detection"
        draft.notes.append(
            "All shapes are rectangles, and are used as boxes. For masks, give --task segmentation."
        )
    elif task is None:
        draft.notes.append("The shapes are used as masks. For boxes, give --task detection.")
    for entry, outlines in found:
        if draft.task == "detection":
            entry.label = Objects([Box(name, bounds_of(ring)) for name, ring in outlines])
        else:
            entry.label = Shapes([Polygon([ring], draft.code_of(name)) for name, ring in outlines])
        draft.entries.append(entry)
    if not folder.names_annotations:
        report_singles(draft, images, others, "JSON file")
    return draft


def _outline(shape: dict[str, Any]) -> Ring:
    """Empty for points and lines."""
    points = [(number(x), number(y)) for x, y in shape["points"]]
    kind = shape.get("shape_type") or "polygon"
    if kind == "mask":
        raise UserError("It has a shape of type mask. Export the annotations from LabelMe as VOC masks.")
    if kind == "rectangle" and len(points) >= 2:
        x0, y0, x1, y1 = bounds_of(points)
        return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
    if kind == "circle" and len(points) == 2:
        (x, y), radius = points[0], math.dist(*points)
        angles = (math.tau * corner / _CIRCLE_CORNERS for corner in range(_CIRCLE_CORNERS))
        return [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]
    return points if kind in ("polygon", "rotation", "oriented_rectangle") and len(points) >= 3 else []
