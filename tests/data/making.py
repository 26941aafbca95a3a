"""Small generated files for the data tests."""

import json
import zlib

import numpy as np
import rasterio
from affine import Affine
from PIL import Image

from visdistill.data.opening import open_data

HEIGHT, WIDTH = 12, 16
GRID = Affine(2, 0, 500_000, 0, -2, 4_000_000)


def noise(seed, shape=(HEIGHT, WIDTH, 3), top=256, dtype=np.uint8):
    return np.random.default_rng(zlib.crc32(str(seed).encode())).integers(0, top, shape).astype(dtype)


def stripes(values, dtype=np.uint8, size=(HEIGHT, WIDTH)):
    """Upright stripes of equal width, one for each value or colour."""
    values = np.array(values, dtype)
    return np.repeat(values[np.arange(size[1]) * len(values) // size[1]][None], size[0], axis=0)


def picture(path, pixels=None, *, orientation=None, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(noise(path.parts[-4:]) if pixels is None else pixels)
    if palette:
        image.putpalette(palette)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, **({"exif": exif} if orientation else {}))
    return path


def tiff(path, pixels, *, transform=GRID, crs="EPSG:32617", descriptions=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    count, height, width = pixels.shape
    options = {"driver": "GTiff", "dtype": pixels.dtype, "transform": transform, "crs": crs} | options
    with rasterio.open(path, "w", count=count, height=height, width=width, **options) as file:
        file.write(pixels)
        if descriptions:
            file.descriptions = descriptions
    return path


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def mask_set(root, *masks, classes=None, yaml=None, **options):
    """One training and one validation pair for each mask."""
    for split in ("train", "val"):
        for index, mask in enumerate(masks):
            picture(root / f"images/{split}/{index}.png")
            picture(root / f"masks/{split}/{index}.png", mask, **options)
    if classes:
        text(root / "classes.txt", classes)
    if yaml:
        text(root / "dataset.yaml", yaml)
    return root


def coco(root, split, annotations, categories, images=("a.jpg",)):
    """`annotations` are (image number from 1, category id, further keys)."""
    for name in images:
        picture(root / "images" / split / name)
    document = {
        "images": [
            {"id": i, "file_name": name, "height": HEIGHT, "width": WIDTH} for i, name in enumerate(images, 1)
        ],
        "annotations": [
            {"id": i, "image_id": image, "category_id": id_} | more
            for i, (image, id_, more) in enumerate(annotations)
        ],
        "categories": [{"id": id_, "name": name} for id_, name in categories.items()],
    }
    return text(root / f"annotations/{split}.json", document)


def voc_xml(objects, size=(HEIGHT, WIDTH), filename="x.jpg"):
    """`objects` are (name, xmin, ymin, xmax, ymax, difficult)."""
    parts = "".join(
        f"<object><name>{name}</name><difficult>{hard}</difficult><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, x0, y0, x1, y1, hard in objects
    )
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>\n{sides}\n{parts}</annotation>\n"


def clean(source, **options):
    """Opens data that must have no errors."""
    catalog = open_data(source, **options)
    assert said(catalog, "error") == ""
    return catalog


def said(catalog, severity):
    return "\n".join(f"{one.file}: {one.message}" for one in catalog.problems if one.severity == severity)


def sizes(catalog):
    return {split: len(items) for split, items in catalog.splits.items()}


def everything(catalog):
    return {item.name: item for items in catalog.splits.values() for item in items}


def first(catalog, split="train"):
    return catalog.splits[split][0].read()


def stripe_classes(catalog, count, position=0):
    """The class index of each stripe of a training mask."""
    row = catalog.splits["train"][position].read().target[0]
    return [int(row[(2 * index + 1) * len(row) // (2 * count)]) for index in range(count)]
