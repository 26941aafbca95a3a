"""What a user can get wrong, and what must survive it."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from PIL import Image

import visdistill
from tests.commands.conftest import QUICK
from tests.commands.shortcuts import distill, same_weights
from visdistill import UserError
from visdistill.cli import main
from visdistill.tasks.segmentation import Segmentation


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epocs": 3}, "Did you mean 'epochs'"),
        ({"augmentation": {"cutmx": 1}}, "Did you mean 'cutmix'"),
        ({"size": "large"}, "height x width"),
        ({"epochs": 0}, "greater than 0"),
        ({"recipe": "cdw"}, "Did you mean 'cwd'"),
        ({"recipe": "mobile-classifier"}, "classification"),
        ({"bands": "red,nir"}, "no band 'nir'"),
        ({"device": "cuda:99"}, "no such device"),
        ({"teacher": "tiny_wide"}, "untrained head"),
        ({"teacher": "tiny_wide", "teacher_weights": "missing.pt"}, "missing.pt"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_folder_usable(streets, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        distill(streets, tmp_path, **options)
    assert not (tmp_path / "config.yaml").exists()


def test_a_misspelt_model_folder_is_not_taken_for_a_head(streets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(streets.teacher, "runs/first/student")
    with pytest.raises(UserError, match=r"does not exist. Did you mean runs.first.student"):
        visdistill.eval("runs/first/studnet", streets.data)


@pytest.mark.parametrize("out", [".", "predicted"])
def test_predictions_among_unlabelled_images_are_not_learned_from(streets, tmp_path, out):
    data = shutil.copytree(streets.data, tmp_path / "data")
    photos = data / "unlabelled"
    photos.mkdir(exist_ok=True)
    Image.new("RGB", (80, 64), "teal").save(photos / "a.jpg")
    visdistill.predict(streets.teacher, photos, photos / out)
    assert visdistill.check(data)["unlabelled"] == 1
    assert visdistill.check(streets.data, unlabelled=photos)["unlabelled"] == 1
    again = visdistill.predict(streets.teacher, photos, tmp_path / "again", overlays=False)
    assert [path.name for path in again.rglob("*.png")] == ["a.png"]


def test_export_with_a_teacher_checks_the_data_once_and_leaves_no_workshop(streets, tmp_path, capsys):
    data = shutil.copytree(streets.data, tmp_path / "data")
    (data / "classes.txt").unlink()
    visdistill.train(data, tmp_path / "model", model="tiny", **QUICK)
    capsys.readouterr()
    visdistill.export(tmp_path / "model", data, tmp_path / "out", teacher=tmp_path / "model")
    assert capsys.readouterr().err.count("called by their mask values") == 1
    assert not (tmp_path / "out" / ".qat").exists()


def test_a_folder_is_never_taken_over_by_another_run(streets, tmp_path):
    data = shutil.copytree(streets.data, tmp_path / "data")
    visdistill.train(data, tmp_path / "out", model="tiny", **QUICK)
    kept = shutil.copytree(tmp_path / "out", tmp_path / "kept")
    visdistill.train(data, tmp_path / "out", model="tiny", **QUICK)
    with pytest.raises(UserError, match=r"epochs: 2.0 before, 3.0 now"):
        visdistill.train(data, tmp_path / "out", epochs=3)
    with pytest.raises(UserError, match="not written by this command"):
        distill(streets, tmp_path / "out")
    Image.new("RGB", (80, 64)).save(next((data / "images/train").iterdir()))
    with pytest.raises(UserError, match="train images: 16 "):
        visdistill.train(data, tmp_path / "out")
    (tmp_path / "out/config.yaml").unlink()
    with pytest.raises(UserError, match="would be overwritten"):
        visdistill.train(data, tmp_path / "out", model="tiny", **QUICK)
    assert same_weights(tmp_path / "out", kept)


def test_flags_win_over_a_config_file_which_may_be_another_runs(streets, tmp_path):
    visdistill.train(streets.data, tmp_path, config=streets.teacher / "config.yaml", epochs=1)
    plan = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (plan["epochs"], plan["model"], plan["size"]) == (1, "tiny_wide", [64, 64])


def test_a_config_file_cannot_run_code(streets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    (tmp_path / "settings.yaml").write_text("model: py:planted:build")
    with pytest.raises(UserError, match="--trust planted:build"):
        visdistill.train(streets.data, tmp_path / "out", config=tmp_path / "settings.yaml")
    assert not (tmp_path / "ran").exists()


def test_a_teacher_near_chance_is_said_before_distilling(streets, tmp_path, capsys):
    results = distill(streets, tmp_path, teacher="tiny", teacher_weights="none")
    said = capsys.readouterr().err
    assert said.index("near chance") < said.index("Student: step")
    assert "near chance" in " ".join(results.diagnosis)


def test_a_loss_that_stops_being_finite_is_named_and_the_checkpoint_stays(streets, tmp_path, monkeypatch):
    loss, calls = Segmentation.loss, []

    def failing(self, *arguments):
        calls.append(None)
        return loss(self, *arguments) * (float("nan") if len(calls) > 7 else 1)

    monkeypatch.setattr(Segmentation, "loss", failing)
    with pytest.raises(UserError, match="`task` stopped being finite"):
        visdistill.train(streets.data, tmp_path, model="tiny", checkpoint_seconds=0, **QUICK)
    assert all(weight.isfinite().all() for weight in visdistill.load(tmp_path).parameters())


@pytest.mark.parametrize("batch_size", [1, 5, 40])
def test_any_batch_size_trains(streets, tmp_path, batch_size):
    options = QUICK | {"epochs": 0.3, "batch_size": batch_size}
    visdistill.train(streets.data, tmp_path, model="deeplabv3/resnet18", weights="none", **options)
    assert visdistill.load(tmp_path)(torch.zeros(3, 64, 80)).isfinite().all()


def test_predictions_never_replace_an_image_or_each_other(streets, tmp_path):
    for name in ("a.png", "a.jpg"):
        Image.new("RGB", (40, 40)).save(tmp_path / name)
    with pytest.raises(UserError, match="did not write"):
        visdistill.predict(streets.teacher, tmp_path / "a.png", tmp_path)
    with pytest.raises(UserError, match="would replace"):
        visdistill.predict(streets.teacher, tmp_path, tmp_path / "out")


def test_predictions_replace_earlier_ones_but_never_true_masks(streets, tmp_path):
    data = shutil.copytree(streets.data, tmp_path / "data")
    with pytest.raises(UserError, match="did not write"):
        visdistill.predict(streets.teacher, data / "images/val", data / "masks/val")
    for _ in range(2):
        out = visdistill.predict(streets.teacher, data / "images/val", data / "images/val/out")
        assert len(list(out.rglob("*.png"))) == 8


def test_the_command_line_prints_json_alone_and_errors_without_a_traceback(streets, capsys):
    main(["eval", str(streets.teacher), str(streets.data), "--json"])
    assert {"metric", "score", "per_class"} <= json.loads(capsys.readouterr().out).keys()
    main(["check", str(streets.data), "--json"])
    assert json.loads(capsys.readouterr().out)["splits"] == {"train": 16, "val": 8}
    with pytest.raises(SystemExit, match="1"):
        main(["eval", str(streets.teacher), str(streets.data), "--split", "vall"])
    assert "Did you mean 'val'" in capsys.readouterr().err


def test_help_does_not_import_torch():
    code = "from visdistill.cli import *; main(['run', '--help']); assert 'torch' not in sys.modules"
    assert "--label-fraction" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_unsplit_folder_is_scored_whole_unless_the_model_learned_from_it(streets, tmp_path):
    for split in ("train", "val"):
        for part in ("images", "masks"):
            shutil.copytree(streets.data / part / split, tmp_path / split / "flat" / part)
        shutil.copy(streets.data / "classes.txt", tmp_path / split / "flat")
    new = visdistill.eval(streets.teacher, tmp_path / "val/flat")
    assert new.score == pytest.approx(streets.results.models["baseline"].score)
    assert visdistill.eval(streets.teacher, tmp_path / "train/flat").details["split"] == "val"
