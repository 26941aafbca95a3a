"""Defaults that follow from the hardware and from the teacher."""

import pytest

from visdistill.commands.steps import building, planning
from visdistill.commands.steps.planning import plan
from visdistill.config.settings import RunSettings


def planned(case, out, **options):
    return plan(RunSettings, case.data, out, None, (), {"device": "cpu", **options})


@pytest.mark.parametrize(
    ("hardware", "teacher_share", "recipe"),
    [("gpu", 0.75, "guide-logits"), ("cpu", 0.5, "guide"), ("slow_cpu", 0.3, "guide")],
)
def test_the_teachers_length_and_the_recipe_follow_the_hardware(
    streets, tmp_path, monkeypatch, hardware, teacher_share, recipe
):
    monkeypatch.setattr(planning, "hardware_of", lambda device: hardware)
    settings = planned(streets, tmp_path).settings
    assert settings.teacher_epochs == pytest.approx(teacher_share * settings.epochs)
    assert settings.recipe.name == recipe


def test_a_guide_with_random_weights_is_not_read(streets, tmp_path):
    settings = planned(streets, tmp_path, teacher_weights="none").settings
    assert settings.teacher.startswith("guided/") and settings.recipe.name == "segmentation"


@pytest.mark.parametrize(("size", "expected"), [("352x1152", (384, 1152)), ("416x256", (416, 384))])
def test_a_ready_made_teacher_is_enlarged_side_by_side(prepared, tmp_path, monkeypatch, size, expected):
    monkeypatch.setattr(building, "is_ready_made", lambda *_: True)
    job = planned(prepared("detection"), tmp_path, teacher="tiny", size=size)
    assert building.build(job, "teacher", keep_head=True).card.input_size == expected
