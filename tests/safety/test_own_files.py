"""`predict` and `check` replace only what they wrote, and write only in `--out`."""

import shutil

import pytest

import visdistill
from tests.safety.conftest import BRIEF, contents
from visdistill import UserError


def test_a_corrected_prediction_is_kept(data, segmenter, tmp_path):
    visdistill.predict(segmenter, data / "images/val", tmp_path / "first")
    out = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    visdistill.predict(segmenter, data / "images/val", out)
    shutil.copy(data / "masks/val/val_00001.png", out)
    before = contents(out)
    with pytest.raises(UserError, match=r"val_00001\.png, which has been edited"):
        visdistill.predict(segmenter, data / "images/val", out)
    assert contents(out) == before


def test_a_failed_prediction_reserves_no_names(data, segmenter, tmp_path):
    last = data / "images/val/val_00001.jpg"
    whole = last.read_bytes()
    last.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match="val_00001"):
        visdistill.predict(segmenter, data / "images/val", tmp_path / "out")
    last.write_bytes(whole)
    (tmp_path / "out").mkdir(exist_ok=True)
    shutil.copy(data / "masks/val/val_00001.png", tmp_path / "out")
    with pytest.raises(UserError, match="did not write"):
        visdistill.predict(segmenter, data / "images/val", tmp_path / "out")


def test_check_replaces_only_its_own_contact_sheet(data, tmp_path):
    for _ in range(2):
        visdistill.check(data, tmp_path / "out")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/contact_sheet.jpg").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        visdistill.check(data, tmp_path / "mine")
    assert (tmp_path / "mine/contact_sheet.jpg").read_text() == "mine"


def test_an_output_folder_never_hides_or_adds_data(data):
    expected = visdistill.check(data)
    with pytest.raises(UserError, match="holds images of the data set"):
        visdistill.check(data, data / "images/val")
    for out in (data, data / "checked", data / "checked"):
        visdistill.check(data, out)
    assert visdistill.check(data) == expected


def test_names_in_a_list_cannot_lead_a_write_out_of_the_folder(data, tmp_path):
    lists = tmp_path / "a/b/lists"
    lists.mkdir(parents=True)
    for split, base in (("train", "../../../data"), ("val", data)):
        stems = [path.stem for path in (data / "images" / split).iterdir()]
        lines = [f"{base}/images/{split}/{stem}.jpg {base}/masks/{split}/{stem}.png" for stem in stems]
        (lists / f"{split}.txt").write_text("\n".join(lines))
    before, out = contents(tmp_path), tmp_path / "a/b/out"
    visdistill.run(lists, out, teacher="tiny", student="tiny", int8=False, **BRIEF)
    assert {path: held for path, held in contents(tmp_path).items() if out not in path.parents} == before
