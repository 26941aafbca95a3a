"""One suite that takes each task through train, distil, resume, eval, predict and export."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import visdistill
from tests.commands.conftest import QUICK
from tests.commands.shortcuts import distill, log_of, same_weights
from visdistill.data.images import find_images
from visdistill.training.loop import Trainer


def test_training_lowers_the_loss_and_eval_repeats_the_score(case):
    losses = [line["loss"] for line in log_of(case.teacher)]
    assert np.mean(losses[-8:]) < np.mean(losses[:8])
    scores = visdistill.eval(case.teacher, case.data)
    assert scores.score == pytest.approx(case.results.models["baseline"].score)
    assert list(scores.per_class) == case.results.data.classes


def test_a_broken_distillation_resumes_to_the_same_weights(case, tmp_path, monkeypatch):
    distill(case, tmp_path / "whole")
    step, taken = Trainer.step, []

    def breaking(self, batch, index):
        if self.distiller.shares:  # Not the trial steps of the estimate.
            taken.append(index)
            if len(taken) == 6:
                raise KeyboardInterrupt
        return step(self, batch, index)

    monkeypatch.setattr(Trainer, "step", breaking)
    with pytest.raises(KeyboardInterrupt):
        distill(case, tmp_path / "broken", checkpoint_seconds=0)
    assert not same_weights(tmp_path / "whole", tmp_path / "broken")
    visdistill.load(tmp_path / "broken")
    visdistill.distill(case.data, tmp_path / "broken")
    assert taken == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    assert [line["loss"] for line in log_of(tmp_path / "broken")] == [
        line["loss"] for line in log_of(tmp_path / "whole")
    ]


def test_zero_weights_give_the_weights_of_plain_training(case, tmp_path):
    distill(case, tmp_path / "taught")
    recipe = yaml.safe_load((tmp_path / "taught/config.yaml").read_text())["recipe"]
    distill(
        case, tmp_path / "zero", recipe=recipe | {"terms": [term | {"weight": 0} for term in recipe["terms"]]}
    )
    visdistill.train(case.data, tmp_path / "plain", model="tiny", **QUICK)
    assert same_weights(tmp_path / "zero", tmp_path / "plain")
    assert not same_weights(tmp_path / "taught", tmp_path / "plain")


def test_predictions_mirror_the_input_at_its_own_size(case, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    first = next(case.data.rglob("val*.jpg"))
    shutil.copy(first, tmp_path / "in/a.jpg")
    Image.open(first).resize((131, 97)).save(tmp_path / "in/deep/=b ü.png")
    out = visdistill.predict(case.teacher, tmp_path / "in", tmp_path / "out")
    assert len(list((out / "overlays").rglob("*.jpg"))) == 2
    model = visdistill.load(case.teacher)
    if case.task == "segmentation":
        expected = model(find_images(tmp_path / "in/deep")[0].read().image)[0].argmax(0)
        assert np.array_equal(Image.open(out / "deep/=b ü.png"), expected)
        assert Image.open(out / "a.png").size == (80, 64)
    elif case.task == "classification":
        rows = list(csv.DictReader((out / "predictions.csv").read_text(encoding="utf-8").splitlines()))
        assert [row["file"] for row in rows] == ["a.jpg", "deep/=b ü.png"]
        assert all(
            row["class"] in model.card.classes and 1 / 8 <= float(row["probability"]) <= 1 for row in rows
        )
    else:
        rows = json.loads((out / "detections.json").read_bytes())
        assert {row["category_id"] for row in rows} <= {1, 2, 3}
        rights = [row["bbox"][0] + row["bbox"][2] for row in rows if row["file_name"] == "deep/=b ü.png"]
        assert 80 < max(rights) <= 131.01


def test_run_leaves_a_whole_folder_whose_onnx_file_agrees_with_pytorch(case, tmp_path):
    results = visdistill.run(
        case.data, tmp_path, teacher="tiny_wide", student="tiny", **QUICK | {"epochs": 6}
    )
    stored = json.loads((tmp_path / "results.json").read_bytes())
    assert list(stored["models"]) == ["teacher", "baseline", "student", "onnx", "int8"]
    assert results.models["onnx"].score == pytest.approx(results.models[results.exported].score, abs=0.05)
    assert "<img" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(log_of(tmp_path / "baseline")) == len(log_of(tmp_path / "student"))

    images = torch.stack([item.read().image for item in find_images(case.data)[:3]])[:, :, :50, :70].float()
    ours, theirs = (
        visdistill.load(tmp_path / name)(images) for name in (results.exported, "export/model.onnx")
    )
    if case.task == "detection":
        ours, theirs = ours.scores[:, :5], theirs.scores[:, :5]
    torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=1e-3)
    assert b"site-packages" not in (tmp_path / "export/model.onnx").read_bytes()

    frames = next(case.data.rglob("val*.jpg"))
    assert Image.open(visdistill.animate(tmp_path, frames, tmp_path / "a.gif")).width > 4 * 300


def test_report_shows_one_run_or_several(streets, tmp_path):
    student = distill(streets, tmp_path / "taught").models["student"]
    assert f"{student.score:.1f}" in visdistill.report(tmp_path / "taught").read_text(encoding="utf-8")
    both = visdistill.report(streets.teacher, tmp_path / "taught", out=tmp_path / "both.html")
    assert "taught" in both.read_text(encoding="utf-8")


def test_the_demo_says_that_it_is_synthetic_and_what_the_teacher_had(tmp_path):
    visdistill.demo("classification", tmp_path, epochs=2, teacher_epochs=0.1)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "synthetic" in page and "The teacher learned from 2,000 labelled images" in page
