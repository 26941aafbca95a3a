"""Labels and band files that look like something else."""

import numpy as np
import pytest
from PIL import Image

from tests.data.making import (
    clean,
    everything,
    first,
    mask_set,
    noise,
    picture,
    said,
    sizes,
    stripe_classes,
    stripes,
    text,
    tiff,
    voc_xml,
)
from visdistill.data.opening import open_data

BOX = voc_xml([("cat", 1, 1, 8, 6, 0)])


def band_files(root, pattern, bands):
    for band in bands:
        path = root / pattern.format(band)
        tiff(path, noise(path.parts[-3:], (3 if band == "TCI" else 1, 12, 16), 3000, np.uint16))


def painted(colours, alpha):
    return np.dstack([stripes(colours), stripes(alpha)])


def table(root, header, *rows):
    for index in range(len(rows)):
        picture(root / f"{index}.jpg")
    text(root / "train.csv", "\n".join([f"file,{header}", *(f"{i}.jpg,{row}" for i, row in enumerate(rows))]))
    return root


@pytest.mark.parametrize("mirrored", [False, True])
def test_binary_masks_in_a_folder_for_each_class(tmp_path, mirrored):
    for index, name in enumerate(["road", "car"] * 2):
        picture(tmp_path / "images" / (name * mirrored) / f"{index}.jpg")
        picture(tmp_path / f"masks/{name}/{index}.png", stripes([0, 255]))
    assert ("masks/car, masks/road" in said(open_data(tmp_path), "error")) != mirrored
    text(tmp_path / "dataset.yaml", "classes: {0: background, 255: thing}")
    assert clean(tmp_path).class_counts == {"background": 384, "thing": 384}


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_greys_on_edges_are_blur(tmp_path, mode):
    rows, columns = np.mgrid[:24, :32]
    disc = np.uint8(255) * (np.hypot(rows - 11.2, columns - 15.3) < 9)
    halved = Image.fromarray(disc).reduce(2)
    assert len(np.unique(halved)) == 5
    catalog = clean(mask_set(tmp_path, np.asarray(halved.convert(mode))))
    assert catalog.classes == ["background", "foreground"]
    assert np.array_equal(first(catalog).target, np.asarray(halved) >= 128)


def test_a_rare_grey_area_is_a_class(tmp_path):
    catalog = clean(mask_set(tmp_path, stripes([0, 0, 0, 0, 128, 255, 255, 255])))
    assert stripe_classes(catalog, 8) == [0, 0, 0, 0, 1, 2, 2, 2]


@pytest.mark.parametrize("paint", [0, 255, (0, 0, 0), (255, 255, 255)])
@pytest.mark.parametrize(("alpha", "indices"), [([0, 255], [0, 1]), ([0, 2, 1], [0, 2, 1])])
def test_opacity_is_the_value_of_plain_paint(tmp_path, paint, alpha, indices):
    catalog = clean(mask_set(tmp_path, painted([paint], alpha)))
    assert stripe_classes(catalog, len(alpha)) == indices


def test_black_paint_among_colours_does_not_join_the_background(tmp_path):
    mask = painted([(0, 0, 0)] * 3 + [(255, 0, 0)], [0, 0, 255, 255])
    assert "black paint" in said(open_data(mask_set(tmp_path, mask)), "error")


def test_colours_on_transparency(tmp_path):
    mask = painted([(9, 9, 9), (255, 0, 0), (255, 255, 255)], [0, 255, 255])
    catalog = clean(mask_set(tmp_path, mask))
    assert catalog.classes == ["#000000", "#ff0000", "#ffffff"]
    assert stripe_classes(catalog, 3) == [0, 1, 2]


@pytest.mark.parametrize(
    ("image", "mask", "bands", "names"),
    [
        ("images/LC08_@_{}.TIF", "masks/LC08_@.tif", "SR_B2 ST_B10 ST_TRAD QA_PIXEL", ["b2", "b10"]),
        ("@/@_{}.TIF", "@/mask.tif", "SR_B2 ST_B10 SR_QA_AEROSOL", ["b2", "b10"]),
        ("@/{}.tif", "@/mask.tif", "B02 B03 TCI SCL", ["b02", "b03"]),
    ],
)
def test_satellite_products(tmp_path, image, mask, bands, names):
    for scene in ("north", "south", "west"):
        band_files(tmp_path, image.replace("@", scene), bands.split())
        tiff(tmp_path / mask.replace("@", scene), stripes([0, 1]))
    catalog = clean(tmp_path)
    assert (catalog.task, catalog.bands, len(everything(catalog))) == ("segmentation", names, 3)
    assert not catalog.unlabelled and any(bands.split()[-1] in note for note in catalog.notes)


@pytest.mark.parametrize(("suffix", "label"), [("txt", "0 .5 .5 .5 .5"), ("xml", BOX)])
def test_boxes_on_band_files(tmp_path, suffix, label):
    for scene, split in (("north", "train"), ("south", "val")):
        band_files(tmp_path, f"images/{scene}_{{}}.tif", ["B02", "B03"])
        text(tmp_path / f"labels/{scene}.{suffix}", label)
        text(tmp_path / f"{split}.txt", scene)
    catalog = clean(tmp_path)
    assert (catalog.bands, sizes(catalog)) == (["b02", "b03"], {"train": 1, "val": 1})
    assert list(catalog.class_counts.values()) == [2]


def test_annotated_photos_in_a_folder_named_like_masks(tmp_path):
    for name in ("with_mask/a", "with_mask/b", "bare/c", "bare/d"):
        picture(tmp_path / f"{name}.jpg")
        text(tmp_path / f"{name}.xml", BOX)
    catalog = clean(tmp_path)
    assert catalog.class_counts == {"cat": 4} and "no image" not in said(catalog, "warning")


@pytest.mark.parametrize("start", [0, 1])
def test_numbered_labels_take_the_names_in_order(tmp_path, start):
    text(tmp_path / "classes.txt", "cat\ndog")
    catalog = clean(table(tmp_path, "label", *[start] * 4, *[start + 1] * 3))
    assert (catalog.class_counts, catalog.class_ids) == ({"cat": 4, "dog": 3}, [start, start + 1])


def test_split_lists_with_numbers_after_the_names(tmp_path):
    for name, split in (("Bengal_1", "trainval"), ("pug_1", "val")):
        picture(tmp_path / f"images/{name}.jpg")
        picture(tmp_path / f"annotations/trimaps/{name}.png", stripes([1, 2, 3]))
        text(tmp_path / f"annotations/{split}.txt", f"{name} 6 1 2\n")
    assert [item.name for item in clean(tmp_path).splits["val"]] == ["images/pug_1.jpg"]


@pytest.mark.parametrize(("size", "wrong"), [("16,12", False), ("6,4", False), ("32,24", True)])
def test_the_size_in_a_table_of_boxes(tmp_path, size, wrong):
    table(tmp_path, "width,height,class,xmin,ymin,xmax,ymax", *[f"{size},cat,2,2,8,6"] * 3)
    errors = said(open_data(tmp_path), "error")
    assert "made for a size of 32×24" in errors if wrong else not errors


@pytest.mark.parametrize(("label", "several"), [("cat|fox", True), ('"cat, dog"', True), ("hot dog", False)])
def test_several_labels_in_a_cell(tmp_path, label, several):
    table(tmp_path, "label", *["cat", "dog", label] * 3)
    assert ("several labels" in said(open_data(tmp_path), "error")) == several
