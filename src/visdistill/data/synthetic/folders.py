"""Writes generated scenes as an ordinary data set, which is then read like anyone's."""

from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from visdistill.data.synthetic.canvas import Canvas
from visdistill.data.synthetic.scenes import close_up, street
from visdistill.files import atomic, write_json, write_text
from visdistill.structures import Size, TaskName

MASK_CLASSES = ["sky", "building", "road", "pavement", "tree", "car", "pedestrian", "sign", "pole"]
BOX_CLASSES = ["car", "pedestrian", "sign"]
CLOSE_UP_CLASSES = ["bus", "car", "cyclist", "pedestrian", "sign", "traffic_light", "tree", "truck"]

_UNLABELLED = "unlabelled"
_SMALLEST_BOX_SIDE = 3

_Draws = Iterator[tuple[str, Random]]
"""A file stem and a random stream for each image of a split."""


def write_demo_data(
    task: TaskName, folder: Path, *, labelled: int, unlabelled: int, val: int, size: Size, seed: int = 0
) -> None:
    """Writes `train` and `val` splits in the task's plainest layout, and more images in `unlabelled/`.

    Each image depends only on the seed, its split and its number, so no count changes another split.
    """
    for split, count in {"train": labelled, "val": val, _UNLABELLED: unlabelled}.items():
        draws = ((f"{split}_{index:05d}", Random(f"{seed}/{split}/{index}")) for index in range(count))
        _WRITERS[task](folder, split, draws, size)


def _write_masks(folder: Path, split: str, draws: _Draws, size: Size) -> None:
    write_text(folder / "classes.txt", "\n".join(MASK_CLASSES) + "\n")
    for stem, canvas in _labelled_streets(folder, split, draws, size):
        class_of_region = np.array([MASK_CLASSES.index(kind) for kind in canvas.kinds], np.uint8)
        _save(Image.fromarray(class_of_region[canvas.regions()]), folder / "masks" / split / f"{stem}.png")


def _write_boxes(folder: Path, split: str, draws: _Draws, size: Size) -> None:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (stem, canvas) in enumerate(_labelled_streets(folder, split, draws, size), start=1):
        images.append({"id": number, "file_name": f"{stem}.jpg", "height": size[0], "width": size[1]})
        for box in _visible_boxes(canvas):
            annotations.append({"id": len(annotations) + 1, "image_id": number, "iscrowd": 0, **box})
    if images:
        categories = [{"id": number, "name": name} for number, name in enumerate(BOX_CLASSES, start=1)]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        write_json(folder / "annotations" / f"{split}.json", coco)


def _write_close_ups(folder: Path, split: str, draws: _Draws, size: Size) -> None:
    for index, (stem, rng) in enumerate(draws):
        kind = CLOSE_UP_CLASSES[index % len(CLOSE_UP_CLASSES)]
        place = folder / split if split == _UNLABELLED else folder / split / kind
        _save(close_up(kind, size, rng).photograph(rng), place / f"{stem}.jpg")


def _labelled_streets(folder: Path, split: str, draws: _Draws, size: Size) -> Iterator[tuple[str, Canvas]]:
    """Saves every scene's photograph, and yields the scenes that are to get labels."""
    for stem, rng in draws:
        canvas = street(size, rng)
        place = folder / split if split == _UNLABELLED else folder / "images" / split
        _save(canvas.photograph(rng), place / f"{stem}.jpg")
        if split != _UNLABELLED:
            yield stem, canvas


def _visible_boxes(canvas: Canvas) -> Iterator[dict[str, Any]]:
    regions = canvas.regions()
    for region, kind in enumerate(canvas.kinds):
        if kind in BOX_CLASSES and (pixels := np.argwhere(regions == region)).size:
            (top, left), (height, width) = pixels.min(0).tolist(), (np.ptp(pixels, axis=0) + 1).tolist()
            if min(height, width) >= _SMALLEST_BOX_SIDE:
                category = BOX_CLASSES.index(kind) + 1
                yield {"category_id": category, "bbox": [left, top, width, height], "area": len(pixels)}


def _save(picture: Image.Image, path: Path) -> None:
    with atomic(path, durable=False) as partial:
        picture.save(partial, quality=92, subsampling=0)


_WRITERS: dict[TaskName, Callable[[Path, str, _Draws, Size], None]] = {
    "segmentation": _write_masks,
    "detection": _write_boxes,
    "classification": _write_close_ups,
}
