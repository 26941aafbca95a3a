import numpy as np
import pytest
from rasterio.warp import transform

from tests.data.making import (
    GRID,
    HEIGHT,
    WIDTH,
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
)
from visdistill.data.opening import open_data
from visdistill.errors import UserError
from visdistill.structures import IGNORE


def paired_set(root, image, mask, splits=("train", "val")):
    """Each image's first pixel repeats its mask's value, so that a wrong pair shows."""
    for value, (split, name) in enumerate((split, name) for split in splits for name in ("001", "002")):
        picture(root / image.format(s=split, n=name), np.full((HEIGHT, WIDTH, 3), 40 * value, np.uint8))
        picture(root / mask.format(s=split, n=name), stripes([value]))
    return root


def assert_paired(catalog):
    assert sizes(catalog) == {"train": 2, "val": 2}
    samples = [item.read() for item in everything(catalog).values()]
    assert [(int(s.image[0, 0, 0]), int(s.target[0, 0])) for s in samples] == [(40 * i, i) for i in range(4)]


@pytest.mark.parametrize(
    ("image", "mask", "val"),
    [
        ("images/{s}/{n}.jpg", "masks/{s}/{n}.png", "val"),
        ("{s}/images/{n}.jpg", "{s}/labels/{n}.png", "valid"),
        ("set/{s}/Images/{n}.jpg", "set/{s}/Ground Truth/{n}_gt.png", "Validation"),
        ("img_dir/{s}/{n}.png", "ann_dir/{s}/{n}.png", "val"),
        ("{s}/{n}.png", "{s}annot/{n}.png", "val"),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png", "val"),
        ("{s}_images/img_{n}.png", "{s}_masks/mask_{n}.png", "val"),
        ("{s}/{n}_sat.jpg", "{s}/{n}_mask.png", "val"),
        ("{s}/{n}.jpg", "{s}/{n}.png", "val"),
        ("{s}/video{n}/images/0.png", "{s}/video{n}/masks/0.png", "val"),
        ("images/{s}2017/{n}.jpg", "annotations/{s}2017/{n}.jpg.png", "val"),
        ("images/{s}_{n}.png", "masks/{s}_{n}.png", "val"),
        ("{s}/tile_{n}.png", "{s}/mask_{n}.png", "val"),
    ],
)
def test_usual_arrangements(tmp_path, image, mask, val):
    assert_paired(clean(paired_set(tmp_path, image, mask, ("train", val))))


@pytest.mark.parametrize(
    "yaml",
    [
        "train: {images: a/x, masks: b/x}\nval: {images: a/y, masks: b/y}",
        "Train: a\\x\nValidation: a\\y\nlabels: b\ntask: Segmentation",
    ],
)
def test_the_yaml_names_unusual_folders(tmp_path, yaml):
    paired_set(tmp_path / "data", "a/{s}/{n}.png", "b/{s}/{n}.png", ("x", "y"))
    picture(tmp_path / "data/other/001.png")
    assert_paired(clean(text(tmp_path / "set.yml", f"path: data\n{yaml}")))


def test_the_yaml_may_score_on_a_test_folder(tmp_path):
    paired_set(tmp_path, "images/{s}/{n}.png", "masks/{s}/{n}.png", ("train", "test"))
    assert_paired(clean(text(tmp_path / "dataset.yaml", "train: images/train\nval: images/test")))


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("clases: [a, b]", "Did you mean 'classes'"),
        ("task: painting", "`task`"),
        ("classes: !!python/object/apply:os.getcwd []", "tag"),
        ("ignore: 1\nignore: 2", "repeats"),
        ("train: nowhere", "'nowhere'"),
        ("colours:\n  a: #ff0000", "quotes"),
        ("bands: [gren]", "Did you mean 'green'"),
        ("a:\n\t- b", "not valid YAML"),
    ],
)
def test_mistakes_in_the_yaml(tmp_path, yaml, message):
    with pytest.raises(UserError, match=message):
        open_data(mask_set(tmp_path, stripes([0, 1]), yaml=yaml))


@pytest.mark.parametrize("line", ["a/{0}\tb/{0}\n", "a\\{0} b\\{0}\r\n\r\n", '/old/A/{0};"/old/b/{0}"\n'])
def test_list_files(tmp_path, line):
    paired_set(tmp_path, "a/{s} {n}.png", "b/{s} {n}.png", ("x", "y"))
    for split, prefix in (("train", "x"), ("val", "y")):
        lines = "".join(line.format(f"{prefix} {name}.png") for name in ("001", "002"))
        text(tmp_path / f"list/{split}.lst", f"\ufeffMy pairs\n{lines}")
    assert_paired(clean(tmp_path))
    assert sizes(clean(tmp_path / "list/val.lst")) == {"train": 0, "val": 2}


@pytest.mark.parametrize(
    ("kind", "values"), [("labelIds", [7, 26, 33, 4]), ("labelTrainIds", [0, 13, 18, 255])]
)
@pytest.mark.parametrize("listed", [False, True])
def test_cityscapes(tmp_path, kind, values, listed):
    for split in ("train", "val", "test"):
        image = f"leftImg8bit/{split}/ulm/ulm_000000_000019_leftImg8bit.png"
        mask = f"gtFine/{split}/ulm/ulm_000000_000019_gtFine_{kind}.png"
        picture(tmp_path / image)
        picture(tmp_path / mask, stripes(values[3:] if split == "test" else values))
        picture(tmp_path / mask.replace(kind, "color"))
        if listed:
            text(tmp_path / f"{split}.lst", f"{image}\t{mask}")
    catalog = clean(tmp_path)
    assert sizes(catalog) == {"train": 1, "val": 1} and not catalog.unlabelled
    assert stripe_classes(catalog, 4) == [0, 13, 18, IGNORE]
    assert (len(catalog.classes), catalog.classes[13], catalog.class_ids[13]) == (19, "car", 26)


@pytest.mark.parametrize(("stem", "name"), [("2007_000032", "person"), ("mine", "15")])
def test_only_vocs_own_images_get_its_class_names(tmp_path, stem, name):
    picture(tmp_path / f"JPEGImages/{stem}.jpg")
    picture(tmp_path / f"SegmentationClass/{stem}.png", stripes([0, 15, 255]))
    picture(tmp_path / f"SegmentationObject/{stem}.png", stripes([0, 1, 255]))
    assert clean(tmp_path).class_counts[name] == 60


def labels_of(catalog):
    return {name: catalog.classes[item.read().target] for name, item in everything(catalog).items()}


@pytest.mark.parametrize(
    ("files", "classes", "counts"),
    [
        (["train/cat", "train/dog", "val/dog"], ["cat", "dog"], {"train": 4, "val": 2}),
        (
            ["x/Training/cat", "x/Training/dog", "x/valid/Dog", "x/test"],
            ["cat", "dog"],
            {"train": 4, "val": 2},
        ),
        (["cat/train", "dog/train", "cat/val", "dog/val"], ["cat", "dog"], {"train": 4, "val": 4}),
        (["bus", "train", "test_tube"], ["bus", "test_tube", "train"], {"train": 3, "val": 3}),
        (["train/bus", "train/train", "val/train"], ["bus", "train"], {"train": 4, "val": 2}),
        (["mask", "normal"], ["mask", "normal"], {"train": 2, "val": 2}),
        (["train/with_mask", "train/without_mask"], ["with_mask", "without_mask"], {"train": 2, "val": 2}),
        (["10", "2", "unlabeled"], ["2", "10"], {"train": 2, "val": 2}),
    ],
)
def test_class_folders(tmp_path, files, classes, counts):
    for folder in files:
        for name in ("a.jpg", "b.jpg"):
            picture(tmp_path / folder / name)
    catalog = clean(tmp_path)
    assert (catalog.task, catalog.classes, sizes(catalog)) == ("classification", classes, counts)
    assert all(label in name.lower().split("/") for name, label in labels_of(catalog).items())


@pytest.mark.parametrize(
    "table",
    [
        "file,label\n1.jpg,forêt\n2.jpg,lac\n3.jpg,forêt\n",
        "1.jpg\tforêt\n2.jpg\tlac\n3.jpg\tforêt",
        "\ufeffPhotos 2024;\r\n;\r\nLABEL;File\r\nforêt;1.JPG\r\n;\r\n lac ;photos\\2.jpg\r\nForêt "
        ";3.jpg\r\n",
        ",id,class,width\n0,1,forêt,16\n1,2,lac,16\n2,3,fore\u0302t,16\n",
        "image,forêt,lac\n1.jpg,1,0\n2.jpg,0,1\n3.jpg,1,0\n3.jpg,1,0\n",
    ],
)
def test_tables(tmp_path, table):
    for name in "123":
        picture(tmp_path / f"photos/{name}.jpg")
    text(tmp_path / "labels.csv", table)
    assert labels_of(clean(tmp_path)) == {
        "photos/1.jpg": "forêt",
        "photos/2.jpg": "lac",
        "photos/3.jpg": "forêt",
    }


def test_an_unclear_label_column_is_settled_by_the_yaml(tmp_path):
    for name in "abc":
        picture(tmp_path / f"{name}.jpg")
    text(tmp_path / "t.csv", "file,genus,site,split\na.jpg,x,p,train\nb.jpg,y,p,train\nc.jpg,y,q,valid")
    with pytest.raises(UserError, match=r"t\.csv.*'genus', 'site'.*`column`"):
        open_data(tmp_path)
    text(tmp_path / "dataset.yaml", "column: Genus")
    catalog = clean(tmp_path)
    assert (catalog.class_counts, sizes(catalog)) == ({"x": 1, "y": 2}, {"train": 2, "val": 1})


def test_bad_rows_are_named_and_test_images_stay_out(tmp_path):
    for name in ("cat/1", "dog/1", "dog/2", "dog/3"):
        picture(tmp_path / f"{name}.jpg")
    text(
        tmp_path / "train.csv",
        "file,label\ncat/1.jpg,cat\ndog/1.jpg,dog\ncat/2.jpg,cat\ndog/1.jpg,cat\ndog/3.jpg,",
    )
    text(tmp_path / "test.csv", "file\ndog/2.jpg")
    catalog = open_data(tmp_path)
    assert "Line 4: The image 'cat/2.jpg' is missing" in said(catalog, "error")
    assert "dog/1.jpg is listed twice" in said(catalog, "error")
    assert [item.name for item in catalog.unlabelled] == ["dog/3.jpg"]


def test_spreadsheet_debris_is_no_class(tmp_path):
    labels = ["0", "1.0", "1E+00", "0", "1", "0", "#N/A", "about 1"]
    for index in range(len(labels)):
        picture(tmp_path / f"{index}.jpg")
    text(tmp_path / "t.csv", "".join(f"{index}.jpg,{label}\n" for index, label in enumerate(labels)))
    catalog = open_data(tmp_path)
    assert (catalog.class_counts["0"], catalog.class_counts["1"], len(catalog.unlabelled)) == (3, 3, 1)
    assert "7.jpg has the label 'about 1'" in said(catalog, "error")


def ring(left, top, right, bottom, crs):
    corners = [
        GRID @ corner for corner in ((left, top), (right, top), (right, bottom), (left, bottom), (left, top))
    ]
    return list(zip(*transform("EPSG:32617", crs, *zip(*corners, strict=True)), strict=True))


@pytest.mark.parametrize(
    ("name", "crs"), [("scene", "EPSG:4326"), ("labels", "EPSG:32617"), ("labels", "EPSG:3857")]
)
def test_geojson(tmp_path, name, crs):
    polygons = {"lake": [ring(1, 1, 9, 9, crs), ring(3, 3, 5, 5, crs)], "field": [ring(12, 6, 30, 30, crs)]}
    features = [
        {"properties": {"Class": label}, "geometry": {"type": "Polygon", "coordinates": rings}}
        for label, rings in polygons.items()
    ]
    stated = (
        {} if crs == "EPSG:4326" else {"crs": {"properties": {"name": f"urn:ogc:def:crs:EPSG::{crs[5:]}"}}}
    )
    text(tmp_path / f"{name}.geojson", {"type": "FeatureCollection", "features": features} | stated)
    tiff(tmp_path / "scene.tif", noise(0, (4, HEIGHT, WIDTH)))
    expected = np.zeros((HEIGHT, WIDTH))
    expected[1:9, 1:9], expected[3:5, 3:5], expected[6:, 12:] = 2, 0, 1
    catalog = clean(tmp_path)
    assert catalog.classes == ["background", "field", "lake"]
    assert np.array_equal(first(catalog).target, expected)
    tiff(tmp_path / "scene.tif", noise(0, (4, HEIGHT, WIDTH)), crs="EPSG:32610")
    assert "None of its polygons" in said(open_data(tmp_path), "error")


def test_images_without_labels_are_refused_with_the_remedy(tmp_path):
    picture(tmp_path / "images/a.png")
    picture(tmp_path / "drawn/a.png")
    with pytest.raises(UserError, match="`labels`"):
        open_data(tmp_path)
