"""An output folder belongs to one run."""

import json
import shutil

import pytest
import yaml

import visdistill
from tests.safety.conftest import BRIEF, contents
from tests.stored.make import FOLDER
from visdistill import UserError


@pytest.fixture
def out(data, segmenter, tmp_path):
    visdistill.train(data, tmp_path / "out", model=segmenter, **BRIEF)
    return tmp_path / "out"


def edit_plan(out, change):
    plan = yaml.safe_load((out / "config.yaml").read_text())
    change(plan)
    (out / "config.yaml").write_text(yaml.safe_dump(plan))


def test_every_difference_is_shown_at_once(data, segmenter, out):
    before = contents(out)
    shutil.copy(data / "masks/val/val_00000.png", data / "masks/val/val_00001.png")
    card = json.loads((segmenter / "model.json").read_text())
    (segmenter / "model.json").write_text(json.dumps(card | {"mean": [0, 0, 0]}))
    with pytest.raises(UserError) as refusal:
        visdistill.train(data, out, epochs=3, seed=0, augmentation={"flip": 0}, workers=0)
    lines = str(refusal.value).splitlines()[1:-1]
    assert {line.split(":")[0].strip() for line in lines} == {
        "epochs",
        "augmentation.flip",
        "val images",
        "model content",
    }
    assert "  epochs: 1.0 before, 3.0 now" in lines
    assert contents(out) == before


def test_moved_data_is_the_same_data(data, out, tmp_path):
    weights = (out / "model.safetensors").read_bytes()
    visdistill.train(data.rename(tmp_path / "moved"), out)
    assert (out / "model.safetensors").read_bytes() == weights


def test_a_plan_from_before_a_setting_existed_continues(data, out):
    edit_plan(out, lambda plan: (plan.pop("clip"), plan["augmentation"].pop("cutout")))
    with pytest.raises(UserError, match=r"clip: 1\.0 before, 2\.0 now"):
        visdistill.train(data, out, clip=2)
    visdistill.train(data, out, clip=1, augmentation={"cutout": 0})
    edit_plan(out, lambda plan: plan.update(novelty=1))
    with pytest.raises(UserError, match="novelty, which this version lacks"):
        visdistill.train(data, out)


def test_another_command_is_refused(data, out):
    with pytest.raises(UserError, match="but by `visdistill train`"):
        visdistill.run(data, out)


@pytest.mark.parametrize("name", ["config.yaml", "checkpoint.pt", "model.json", "log.jsonl"])
def test_a_users_file_of_the_same_name_is_kept(name, data, tmp_path):
    (tmp_path / name).write_text("mine: 1")
    with pytest.raises(UserError, match="Choose another --out"):
        visdistill.train(data, tmp_path, model="tiny", **BRIEF)
    assert (tmp_path / name).read_text() == "mine: 1"


def test_a_demo_adds_nothing_to_another_runs_folder(tmp_path):
    out = shutil.copytree(FOLDER / "run/finished", tmp_path / "out")
    before = contents(out)
    with pytest.raises(UserError, match="holds another run"):
        visdistill.demo("detection", out)
    assert contents(out) == before
