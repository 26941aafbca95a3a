import json

import pytest

from tests.reporting.runs import add_costs, make_results
from visdistill.errors import UserError
from visdistill.reporting.records import GalleryRow, Results


def test_results_survive_a_round_trip(tmp_path):
    results = make_results(classes=["дорога", "猫"])
    add_costs(results)
    results.models["student"].per_class["猫"] = None
    results.models["student"].details = {"map_small": None}
    results.write(tmp_path)
    assert Results.read(tmp_path) == results


def test_the_file_has_the_public_keys_and_no_empty_figures(tmp_path):
    make_results(exported="student").write(tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text())
    expected = {"format": 1, "task": "segmentation", "metric": "miou", "split": "val", "exported": "student"}
    assert expected.items() <= stored.items()
    assert stored["models"]["teacher"]["score"] == 80
    assert "latency_ms" not in stored["models"]["teacher"]


def test_a_caption_may_come_from_an_undecodable_file_name():
    assert GalleryRow(caption="caf\udce9.jpg", panels={}).caption.encode() == rb"caf\udce9.jpg"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no results.json"),
        ('{"format": 2, "new": 1}', "format 2.*Upgrade"),
        ('{"format": 1', "damaged"),
        ('{"format": 1}', "damaged"),
        ("[]", "damaged"),
    ],
)
def test_unusable_files_are_refused_with_the_cause(tmp_path, text, message):
    if text:
        (tmp_path / "results.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Results.read(tmp_path)
