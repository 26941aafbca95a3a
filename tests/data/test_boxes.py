import json

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from tests.data.making import (
    HEIGHT,
    WIDTH,
    clean,
    coco,
    everything,
    first,
    noise,
    picture,
    said,
    sizes,
    text,
    voc_xml,
)
from visdistill.data.opening import open_data
from visdistill.structures import IGNORE, Window

BOX = {"bbox": [2, 1, 8, 6]}


def test_categories_are_matched_by_name_and_keep_their_ids(tmp_path):
    coco(tmp_path, "train", [(1, 90, BOX), (1, 1, BOX)], {90: "owl", 1: "cat", 7: "dog"})
    coco(tmp_path, "val", [(1, 1, BOX), (1, 2, BOX)], {1: "Owl", 2: "dog"})
    catalog = clean(tmp_path)
    assert (catalog.classes, catalog.class_ids) == (["cat", "dog", "owl"], [1, 7, 90])
    assert first(catalog).target.labels.tolist() == [2, 0]
    assert first(catalog, "val").target.labels.tolist() == [2, 1]
    assert first(catalog).target.xyxy[0].tolist() == [2, 1, 10, 7]
    assert catalog.class_counts == {"cat": 1, "dog": 1, "owl": 2}


def test_an_image_without_boxes_is_background(tmp_path):
    coco(tmp_path, "train", [(2, 1, BOX)], {1: "cat"}, ["a.jpg", "b.jpg"])
    coco(tmp_path, "val", [(1, 1, BOX)], {1: "cat"})
    catalog = clean(tmp_path)
    assert sizes(catalog) == {"train": 2, "val": 1}
    assert first(catalog).target.xyxy.shape == (0, 4) and first(catalog).target.labels.shape == (0,)


def test_bad_boxes_are_reported(tmp_path):
    boxes = [[1, 1, 0, 5], [9, 9, -4, -4], [40, 1, 5, 5], [10, 6, 20, 20], [0, 0, 16.4, 12]]
    coco(tmp_path, "train", [(1, 1, {"bbox": box}) for box in boxes], {1: "cat"})
    catalog = clean(tmp_path)
    assert first(catalog).target.xyxy.tolist() == [[10, 6, 16, 12], [0, 0, 16, 12]]
    warnings = said(catalog, "warning")
    assert all(word in warnings for word in ("a.jpg", "zero area", "inverted", "lies outside"))
    assert warnings.count("clipped") == 1


def test_fractions_in_coco_are_caught(tmp_path):
    coco(tmp_path, "train", [(1, 1, {"bbox": [0.1, 0.2, 0.3, 0.4]})], {1: "cat"})
    assert "fractions" in said(open_data(tmp_path), "error")


def test_crowds_areas_and_windows(tmp_path):
    crowd = {"bbox": [12, 8, 4, 4], "iscrowd": 1}
    coco(tmp_path, "train", [(1, 1, BOX | {"area": 20}), (1, 1, crowd)], {1: "cat"})
    item = clean(tmp_path).splits["train"][0]
    whole, part = item.read().target, item.read(Window(0, 6, 8, 8)).target
    assert whole.crowd.tolist() == [False, True] and whole.areas.tolist() == [20, 16]
    assert part.xyxy.tolist() == [[0, 1, 4, 7]] and part.areas.tolist() == [10]


def test_broken_references_in_coco_are_all_named(tmp_path):
    coco(tmp_path, "train", [(1, 1, BOX), (9, 1, BOX), (1, 5, BOX)], {1: "cat"}, ["a.jpg", "b.jpg"])
    val = coco(tmp_path, "val", [(1, 1, BOX)], {1: "cat"}, ["c.jpg"])
    (tmp_path / "images/train/b.jpg").unlink()
    val.write_text(val.read_text()[:-30])
    errors = said(open_data(tmp_path), "error")
    assert all(word in errors for word in ("image_id 9", "category_id 5", "'b.jpg' is missing", "val.json"))


def test_roboflow_export_and_an_annotation_file_as_source(tmp_path):
    for split in ("train", "valid"):
        document = json.loads(
            coco(tmp_path / "made", split, [(1, 1, BOX)], {0: "pets", 1: "cat"}).read_text()
        )
        document["categories"][1]["supercategory"] = "pets"
        document["images"][0]["file_name"] = "C:\\export\\A.JPG"
        text(tmp_path / "data" / split / "_annotations.coco.json", document)
        picture(tmp_path / "data" / split / "a.jpg")
    catalog = clean(tmp_path / "data")
    assert catalog.classes == ["cat"] and list(everything(catalog)) == ["train/a.jpg", "valid/a.jpg"]
    assert list(everything(clean(tmp_path / "made/annotations/valid.json"))) == ["images/valid/a.jpg"]


def test_coco_polygons_and_run_lengths_as_masks(tmp_path):
    blob = np.asfortranarray(noise(0, (HEIGHT, WIDTH), 2) * (np.arange(WIDTH) > 10)).astype(np.uint8)
    encoded = coco_masks.encode(blob)
    shapes = [
        (1, 7, BOX | {"segmentation": [[2, 1, 10, 1, 10, 7, 2, 7]], "area": 48}),
        (1, 9, BOX | {"segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()}}),
        (1, 9, BOX | {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [0, 3, HEIGHT * WIDTH - 3]}}),
    ]
    coco(tmp_path, "train", shapes, {7: "cat", 9: "dog"})
    expected = 2 * blob
    expected[1:7, 2:10], expected[:3, 0] = 1, 2
    assert clean(tmp_path).task == "detection"
    catalog = clean(tmp_path, task="segmentation")
    assert catalog.classes == ["background", "cat", "dog"]
    assert np.array_equal(first(catalog).target, expected)
    assert np.array_equal(catalog.splits["train"][0].read(Window(2, 5, 7, 9)).target, expected[2:9, 5:14])


def test_voc_counts_from_one_and_follows_its_image_sets(tmp_path):
    for name in "abcd":
        picture(tmp_path / f"JPEGImages/{name}.jpg")
        text(
            tmp_path / f"Annotations/{name}.xml", voc_xml([("dog", 1, 1, 16, 12, 0), ("cat", 3, 2, 7, 4, 1)])
        )
    for name, content in {
        "train": "a\r\nb\r\n",
        "val": "c\n",
        "trainval": "a\nb\nc",
        "cat_val": "d -1",
    }.items():
        text(tmp_path / f"ImageSets/Main/{name}.txt", content)
    catalog = clean(tmp_path)
    boxes = first(catalog).target
    assert sizes(catalog) == {"train": 2, "val": 1} and "d.jpg" in said(catalog, "warning")
    assert boxes.xyxy.tolist() == [[0, 0, 16, 12], [2, 1, 7, 4]]
    assert boxes.labels.tolist() == [1, 0] and boxes.difficult.tolist() == [False, True]


def test_voc_with_fractions_is_taken_as_it_stands(tmp_path):
    picture(tmp_path / "photo.jpg")
    text(tmp_path / "other.xml", voc_xml([("cat", "2,5", 1, 7.5, 4, "")], filename="photo.jpg"))
    assert first(clean(tmp_path)).target.xyxy.tolist() == [[2.5, 1, 7.5, 4]]


def yolo(root, row="2 0.5 0.5 0.5 0.5\n"):
    for split in ("train", "valid"):
        picture(root / split / "images/a.jpg")
        text(root / split / "labels/a.txt", row)
    picture(root / "train/images/empty.jpg")
    return root


@pytest.mark.parametrize(
    ("yaml", "classes", "ids"),
    [
        (None, ["2"], [2]),
        (
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 3\nnames: [a, b, c]",
            ["a", "b", "c"],
            [0, 1, 2],
        ),
        (
            "path: ../datasets/x\ntrain: train/images\nval: valid\ntest:\nnames: {2: c, 0: a}\ndownload: "
            "|\n  exit()",
            ["a", "c"],
            [0, 2],
        ),
        ("names: ['2', '1', '0']", ["2", "1", "0"], [0, 1, 2]),
    ],
)
def test_yolo(tmp_path, yaml, classes, ids):
    if yaml:
        text(tmp_path / "data.yaml", yaml)
    catalog = clean(yolo(tmp_path))
    assert (catalog.classes, catalog.class_ids, sizes(catalog)) == (classes, ids, {"train": 2, "val": 1})
    assert first(catalog).target.xyxy.tolist() == [[4, 3, 12, 9]]
    assert first(catalog).target.labels.tolist() == [len(classes) - 1]


def test_yolo_polygons(tmp_path):
    text(yolo(tmp_path, "1 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75") / "classes.txt", "cat\ndog")
    assert clean(tmp_path).class_counts == {"background": 480, "cat": 0, "dog": 96}
    assert first(clean(tmp_path, task="detection")).target.xyxy.tolist() == [[4, 3, 12, 9]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [("0 8 6 4 4", "pixels"), ("5 .5 .5 .1 .1", "'5' is not among"), ("0 .5 .5 .1 .1\n0 .5", "Line 2")],
)
def test_bad_yolo_rows(tmp_path, row, cause):
    text(yolo(tmp_path, row) / "obj.names", "cat\ndog")
    errors = said(open_data(tmp_path), "error")
    assert "labels/a.txt" in errors and cause in errors


def test_labelme(tmp_path):
    shapes = [
        {"label": "bus", "shape_type": "rectangle", "points": [[10, 7], [2, 1]]},
        {"label": "__ignore__", "shape_type": "polygon", "points": [[0, 0], [4, 0], [4, 2], [0, 2]]},
        {"label": "bus", "shape_type": "point", "points": [[1, 1]]},
    ]
    picture(tmp_path / "a.jpg")
    text(tmp_path / "a.json", {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH})
    text(tmp_path / "labels.txt", "__ignore__\n_background_\ncar\nbus\n")
    expected = np.zeros((HEIGHT, WIDTH))
    expected[1:7, 2:10], expected[:2, :4] = 2, IGNORE
    catalog, boxes = clean(tmp_path), clean(tmp_path, task="detection")
    assert catalog.classes == ["_background_", "car", "bus"] and "point" in said(catalog, "warning")
    assert np.array_equal(first(catalog).target, expected)
    assert boxes.classes == ["car", "bus"] and first(boxes).target.xyxy.tolist() == [[2, 1, 10, 7]]


def test_a_table_of_boxes(tmp_path):
    picture(tmp_path / "a.jpg")
    text(
        tmp_path / "boxes.csv",
        "filename,width,class,xmin,ymin,xmax,ymax\na.jpg,16,dog,1,2,3,4\na.jpg,16,cat,5,6,7,8",
    )
    boxes = first(clean(tmp_path)).target
    assert boxes.xyxy.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]] and boxes.labels.tolist() == [1, 0]
