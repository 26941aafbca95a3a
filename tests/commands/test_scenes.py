"""Multispectral rasters through training, caching, prediction and export."""

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

import visdistill
from tests.commands.conftest import QUICK
from tests.commands.shortcuts import log_of
from visdistill import UserError
from visdistill.tasks import tiling

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def write_scene(path, size, seed):
    """Only the near-infrared band tells the classes apart. The top rows are nodata."""
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.integers(2, size=(size[0] // 16, size[1] // 16)), np.ones((16, 16), int))
    pixels = rng.integers(1000, 1200, (4, *size)).astype(np.uint16)
    pixels[3] += (3000 * mask).astype(np.uint16)
    pixels[:, :5] = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    shifted = rasterio.Affine(10, 0, TRANSFORM.c + 50_000 * seed, 0, -10, TRANSFORM.f)
    with rasterio.open(path, "w", "GTiff", size[1], size[0], 4, "EPSG:32617", shifted, "uint16", 0) as raster:
        raster.write(pixels)
        raster.descriptions = ("red", "green", "blue", "nir")
    return mask


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for seed in range(10):
        split = "train" if seed < 8 else "val"
        mask = write_scene(root / f"data/images/{split}/{seed}.tif", (64, 64), seed)
        (root / f"data/masks/{split}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask.astype(np.uint8)).save(root / f"data/masks/{split}/{seed}.png")
    rates = {"learning_rate": 1e-2}
    visdistill.train(root / "data", root / "teacher", model="tiny", **QUICK | rates | {"epochs": 40})
    return root


def test_a_four_band_teacher_teaches_an_rgb_student(root, tmp_path):
    options = {
        "teacher": root / "teacher",
        "student": "tiny",
        "bands": "red,green,3",
        "recipe": "remote-sensing",
    }
    results = visdistill.distill(root / "data", tmp_path, **options, **QUICK)
    assert results.models["teacher"].score > 85
    assert log_of(tmp_path)[0]["terms"]["nir"] > 0
    exported = visdistill.load(visdistill.export(tmp_path, root / "data", tmp_path / "export"))
    assert exported(torch.zeros(1, 3, 32, 48)).shape == (1, 2, 32, 48)


def test_a_large_scene_streams_to_a_geotiff_with_no_seams(root, tmp_path, monkeypatch):
    mask = write_scene(tmp_path / "in/scene.tif", (640, 1104), seed=0)
    visdistill.predict(root / "teacher", tmp_path / "in", tmp_path / "one", window=96)
    monkeypatch.setattr(tiling, "_VALUES_A_BLOCK", 1)
    visdistill.predict(root / "teacher", tmp_path / "in", tmp_path / "many", window=96)
    with rasterio.open(tmp_path / "one/scene.tif") as one, rasterio.open(tmp_path / "many/scene.tif") as many:
        assert (many.crs, many.transform, many.nodata) == ("EPSG:32617", TRANSFORM, 255)
        assert many.profile["tiled"] and many.profile["compress"] == "deflate"
        predicted = many.read(1)
        assert (predicted != one.read(1)).mean() < 1e-5
    assert (predicted[:5] == 255).all() and (predicted[5:] == mask[5:]).mean() > 0.9


def test_flips_scales_and_windows_stay_aligned(root):
    scores = visdistill.eval(root / "teacher", root / "data", flip=True, scales="0.75,1,1.25", window="48x48")
    assert scores.score > 85


def test_another_depth_is_refused(root, tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "photo.png")
    with pytest.raises(UserError, match="It is 8-bit"):
        visdistill.predict(root / "teacher", tmp_path / "photo.png", tmp_path / "out")


def test_another_scale_is_refused(root, tmp_path):
    with rasterio.open(root / "data/images/val/8.tif") as scene:
        profile, pixels = scene.profile | {"dtype": "float32"}, scene.read() / 10_000
    with rasterio.open(tmp_path / "reflectance.tif", "w", **profile) as raster:
        raster.write(pixels)
    with pytest.raises(UserError, match="values around"):
        visdistill.predict(root / "teacher", tmp_path / "reflectance.tif", tmp_path / "out")


def test_bands_that_a_dataset_yaml_renamed_are_renamed_for_prediction_too(root, tmp_path):
    (tmp_path / "data.yaml").write_text(f"path: {root / 'data'}\nband_names: [nir, red, green, blue]")
    options = QUICK | {"epochs": 20, "learning_rate": 1e-2}
    visdistill.train(tmp_path / "data.yaml", tmp_path / "model", model="tiny", bands="blue", **options)
    mask = write_scene(tmp_path / "in/scene.tif", (64, 64), seed=20)
    visdistill.predict(tmp_path / "model", tmp_path / "in", tmp_path / "out")
    with rasterio.open(tmp_path / "out/scene.tif") as predicted:
        assert (predicted.read(1)[5:] == mask[5:]).mean() > 0.85
