import json

import numpy as np
import pytest
from PIL import Image

from visdistill.data.synthetic import write_demo_data
from visdistill.data.synthetic.folders import BOX_CLASSES, CLOSE_UP_CLASSES, MASK_CLASSES


def write(task, folder, **changes):
    write_demo_data(task, folder, **{"labelled": 16, "unlabelled": 3, "val": 8, "size": (96, 128), **changes})
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def stack(folder):
    return np.stack([Image.open(path) for path in sorted(folder.iterdir())])


@pytest.mark.parametrize("task", ["segmentation", "detection", "classification"])
def test_images_are_all_different_and_depend_only_on_the_seed(tmp_path, task):
    files = write(task, tmp_path / "a")
    images = {name: content for name, content in files.items() if name.endswith(".jpg")}
    assert len(set(images.values())) == 16 + 3 + 8
    assert stack(tmp_path / "a" / "unlabelled").shape == (3, 96, 128, 3)
    assert sum("unlabelled" in name for name in files) == 3
    assert files.items() <= write(task, tmp_path / "b", unlabelled=5).items()
    assert not set(images.values()) & set(write(task, tmp_path / "c", seed=1).values())


def test_masks_hold_every_class_and_colour_alone_does_not_give_them(tmp_path):
    write("segmentation", tmp_path, labelled=40)
    assert (tmp_path / "classes.txt").read_text().split() == MASK_CLASSES
    colours, masks = (
        {split: stack(tmp_path / kind / split) for split in ("train", "val")} for kind in ("images", "masks")
    )
    assert np.unique(masks["val"]).tolist() == list(range(len(MASK_CLASSES)))
    cells = {split: (pixels // 16) @ np.array([256, 16, 1]) for split, pixels in colours.items()}
    votes = np.zeros((16**3, len(MASK_CLASSES)))
    np.add.at(votes, (cells["train"], masks["train"]), 1)
    assert (votes.argmax(1)[cells["val"]] == masks["val"]).mean() < 0.6


def test_boxes_fit_the_objects_in_the_same_scenes_masks(tmp_path):
    write("segmentation", tmp_path / "masks")
    coco = json.loads(write("detection", tmp_path / "boxes")["annotations/train.json"])
    masks = stack(tmp_path / "masks" / "masks" / "train")
    names = {category["id"]: category["name"] for category in coco["categories"]}
    assert {names[box["category_id"]] for box in coco["annotations"]} == set(BOX_CLASSES)
    for box in coco["annotations"]:
        x, y, width, height = box["bbox"]
        inside = masks[box["image_id"] - 1, y : y + height, x : x + width]
        own = inside == MASK_CLASSES.index(names[box["category_id"]])
        assert own.shape == (height, width) and own.sum() >= box["area"]
        assert all(edge.any() for edge in (own[0], own[-1], own[:, 0], own[:, -1]))


def test_class_folders_are_balanced(tmp_path):
    write("classification", tmp_path, size=(32, 32))
    sizes = {folder.name: len(list(folder.iterdir())) for folder in (tmp_path / "train").iterdir()}
    assert sizes == dict.fromkeys(CLOSE_UP_CLASSES, 2)
