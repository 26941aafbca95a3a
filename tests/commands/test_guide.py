"""The default recipe follows the teacher and the data, and a guided teacher's features are cached."""

from functools import partial

import pytest
import timm
import yaml

import visdistill
from tests.commands.conftest import QUICK
from tests.commands.shortcuts import distill, log_of
from visdistill.commands.steps import diagnosis
from visdistill.commands.steps.planning import plan
from visdistill.config.settings import DistillSettings
from visdistill.models.dinov2 import create_dinov2

LOGITS = {"pixel_kd", "dist"}


@pytest.fixture(scope="module")
def guided(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", partial(timm.create_model, embed_dim=12, num_heads=2))
        patch.setattr("visdistill.models.guided.create_dinov2", lambda pretrained: create_dinov2(False))
        data = prepared("segmentation").data
        visdistill.train(data, folder, model="guided/tiny", **QUICK | {"epochs": 0.5})
        yield folder


@pytest.mark.parametrize(
    ("options", "recipe", "terms"),
    [
        ({}, "guide", {"hint"}),
        ({"label_fraction": 0.5}, "guide-logits", {"hint", *LOGITS}),
        ({"teacher_flip": True}, "guide-logits", {"hint", *LOGITS}),
    ],
)
def test_logits_teach_only_where_they_can_add_to_the_labels(
    streets, guided, tmp_path, options, recipe, terms
):
    assert distill(streets, tmp_path, teacher=guided, epochs=1, **options).recipe == recipe
    first = log_of(tmp_path)[0]
    assert first["terms"].keys() == {"task", *terms}
    assert all(first["shares"][name] > 0 for name in terms)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["cache"] == "warp"


def test_a_loaded_teacher_gets_the_recipe_of_its_folder(streets, guided, tmp_path):
    assert distill(streets, tmp_path, teacher=visdistill.load(guided), epochs=0.5).recipe == "guide"


def test_a_saved_teacher_remembers_that_its_guide_is_random(streets, guided, tmp_path):
    brief = QUICK | {"epochs": 0.5}
    visdistill.train(streets.data, tmp_path / "first", model="guided/tiny", weights="none", **brief)
    visdistill.train(streets.data, tmp_path / "further", model=tmp_path / "first", **brief)
    visdistill.train(
        streets.data, tmp_path / "filled", model="guided/tiny", weights=tmp_path / "first", **brief
    )

    def recipe(teacher, weights=None):
        options = QUICK | {"teacher": teacher, "teacher_weights": weights}
        return plan(DistillSettings, streets.data, tmp_path / "out", None, (), options).settings.recipe.name

    assert recipe(tmp_path / "further") == recipe(tmp_path / "filled") == "segmentation"
    assert recipe("guided/tiny", tmp_path / "first/model.safetensors") == "segmentation"
    assert recipe(tmp_path / "first", guided) == "guide"


@pytest.mark.parametrize(("recipe", "tuning_helps"), [("guide", False), ("guide-logits", True)])
def test_a_weak_teacher_is_sent_to_train_only_if_its_training_teaches(
    streets, guided, tmp_path, monkeypatch, recipe, tuning_helps
):
    monkeypatch.setattr(diagnosis, "_NEAR_CHANCE", 0)
    monkeypatch.setattr(diagnosis, "_USEFUL_LEAD", 100)
    options = QUICK | {"teacher": guided, "student": "tiny", "epochs": 0.5}
    notes = visdistill.compare(streets.data, tmp_path, recipes=recipe, **options).notes
    (finding,) = (note for note in notes if "better than the baseline" in note)
    assert ("try more --teacher-epochs" in finding) == tuning_helps
    assert ("--unlabelled" in finding) != tuning_helps


def test_another_teacher_teaches_by_its_logits(streets, tmp_path):
    assert distill(streets, tmp_path, epochs=0.5).recipe == "segmentation"
    with pytest.raises(visdistill.UserError, match=r"no layer 'encoder\.semantics'"):
        distill(streets, tmp_path / "other", recipe="guide")
