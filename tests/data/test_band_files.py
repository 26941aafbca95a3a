"""Scenes of one file a band, where a table, a list or a COCO file names the images."""

import numpy as np
import pytest
from affine import Affine

from tests.data.making import GRID, HEIGHT, WIDTH, clean, noise, said, sizes, stripes, text, tiff
from visdistill.data.opening import open_data

BANDS = ["b02", "b03", "b04"]
SCENES = {"a": "train", "b": "train", "c": "val"}


def scenes(root, pattern, names=SCENES):
    for name in names:
        for band in BANDS:
            tiff(root / pattern.format(name, band), noise((name, band), (HEIGHT, WIDTH), 9000, np.uint16))


def as_table(root, reference):
    rows = [
        f"{reference.format(name)},{'field' if name == 'b' else 'wood'},{SCENES[name]}" for name in SCENES
    ]
    text(root / "labels.csv", "\n".join(["image,label,split", *rows]))


def as_lists(root, reference):
    for name, split in SCENES.items():
        tiff(root / f"masks/{name}.tif", stripes([0, 1]))
        with (root / f"{split}.lst").open("a") as file:
            file.write(f"{reference.format(name)} masks/{name}.tif\n")


def as_coco(root, reference):
    for split in ("train", "val"):
        names = [name for name in SCENES if SCENES[name] == split]
        document = {
            "images": [{"id": name, "file_name": reference.format(name)} for name in names],
            "annotations": [{"image_id": name, "category_id": 1, "bbox": [1, 1, 4, 4]} for name in names],
            "categories": [{"id": 1, "name": "ship"}],
        }
        text(root / f"{split}.json", document)


@pytest.mark.parametrize("annotate", [as_table, as_lists, as_coco])
@pytest.mark.parametrize(
    ("pattern", "reference"),
    [
        ("images/{}_{}.tif", "{}.tif"),
        ("images/{}_{}.tif", "images/{}_B03.tif"),
        ("images/{1}/{0}.tif", "{}.tif"),
        ("images/{0}/{0}_{1}.tif", "{}.tif"),
    ],
)
def test_a_scene_is_named_by_itself_or_by_one_band(annotate, pattern, reference, tmp_path):
    scenes(tmp_path, pattern)
    annotate(tmp_path, reference)
    catalog = clean(tmp_path)
    assert (catalog.bands, sizes(catalog), catalog.unlabelled) == (BANDS, {"train": 2, "val": 1}, [])
    assert said(catalog, "warning") == ""
    assert np.array_equal(
        catalog.splits["val"][0].read().image[2], noise(("c", "b04"), (HEIGHT, WIDTH), 9000, int)
    )


@pytest.mark.parametrize("reference", ["{}", "{}_b03.tif"])
def test_unlisted_scenes_are_unlabelled_unless_they_are_for_testing(reference, tmp_path):
    scenes(tmp_path, "images/{}_{}.tif", "abcde")
    as_table(tmp_path, reference)
    text(tmp_path / "test.csv", f"image\n{reference.format('e')}")
    assert [item.name for item in clean(tmp_path).unlabelled] == ["images/d.tif"]


def test_files_that_each_have_a_row_are_no_bands(tmp_path):
    scenes(tmp_path, "{}_{}.tif")
    rows = [f"{plate}_{well}.tif,{well}" for plate in SCENES for well in BANDS]
    text(tmp_path / "labels.csv", "\n".join(["file,label", *rows]))
    catalog = clean(tmp_path)
    assert (catalog.bands, sum(sizes(catalog).values())) == (["grey"], 9)


def test_boxes_on_a_coarse_band_are_refused(tmp_path):
    scenes(tmp_path, "images/{}_{}.tif")
    for name in SCENES:
        coarse = noise(name, (HEIGHT // 2, WIDTH // 2), 9000, np.uint16)
        tiff(tmp_path / f"images/{name}_b11.tif", coarse, transform=GRID @ Affine.scale(2))
    as_coco(tmp_path, "{}_b11.tif")
    assert "made for a size of 8×6" in said(open_data(tmp_path), "error")
