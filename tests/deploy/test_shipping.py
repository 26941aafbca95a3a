"""The `export` command with int8: its bill, its budgets, fine-tuning and what a repeat does."""

import copy
import json
import shutil

import pytest
import torch

import visdistill
from tests.deploy.conftest import TASKS
from visdistill import UserError
from visdistill.commands.export import tutor_for
from visdistill.commands.steps import evidence, shipping
from visdistill.commands.steps.quantising import Quantising
from visdistill.commands.steps.trial_images import TrialImages
from visdistill.config.export_settings import ExportSettings
from visdistill.config.exporting import Exporting
from visdistill.deploy.int8.search import Search
from visdistill.deploy.int8.writing import write
from visdistill.training.loop import Trainer


def bill(out):
    return json.loads((out / "export.json").read_text())


@pytest.fixture
def again(trained, tmp_path):
    """A classifier, and a copy of its finished export."""
    case = trained("classification")
    shutil.copytree(case.out, tmp_path / "export")
    return case, tmp_path / "export"


def losing(monkeypatch, *drops):
    """Calibrated files lose the first of these, and fine-tuned ones the last."""
    judged = Search.judged

    def judge(search, scheme):
        return judged(search, scheme)._replace(drop=drops[0 if scheme.layout is search.layout else -1])

    monkeypatch.setattr(Search, "judged", judge)


def test_mobilenet_v3_is_scored_as_a_file_and_kept_within_its_budget(trained, tmp_path):
    data = trained("classification").data
    options = {"weights": "none", "epochs": 2, "batch_size": 8, "size": "64x64", "device": "cpu"}
    visdistill.train(data, tmp_path / "model", model="mobilenetv3_small_100", **options)
    visdistill.export(tmp_path / "model", data, tmp_path, int8=True, shape="64x64")
    results = bill(tmp_path)
    fp32, int8 = results["models"]["onnx"], results["models"]["int8"]
    assert int8["score"] == visdistill.eval(tmp_path / "model.int8.onnx", data).score
    assert results["quantisation"]["search_drop"] <= results["quantisation"]["budget"] == 0.5
    assert 3 * int8["bytes"] <= fp32["bytes"]


@pytest.mark.parametrize(("int8_ms", "shipped"), [(2, "onnx"), (0.5, "int8")])
def test_both_files_are_timed_and_the_faster_is_recommended(again, monkeypatch, int8_ms, shipped):
    case, out = again
    monkeypatch.setattr(evidence, "file_costs", lambda *_: [{"latency_ms": 1}, {"latency_ms": int8_ms}])
    visdistill.export(case.folder, case.data, out, int8=True, max_drop=100)
    assert bill(out)["ship"]["role"] == shipped
    assert all(bill(case.out)["models"][role]["latency_ms"] > 0 for role in ("onnx", "int8"))


def test_a_missed_budget_is_said_fails_and_is_not_recommended(again, monkeypatch, capsys):
    case, out = again
    losing(monkeypatch, 3)
    with pytest.raises(UserError, match="--max-drop"):
        visdistill.export(case.folder, case.data, out, int8=True, max_drop=1)
    assert "int8 misses its budget" in capsys.readouterr().err
    assert bill(out)["ship"]["role"] == "onnx"


def test_a_repeat_makes_nothing_again(again, monkeypatch):
    case, out = again
    monkeypatch.setattr(shipping, "to_onnx", None)
    monkeypatch.setattr(shipping, "Quantising", None)
    shipped = shipping.ship(case.model, case.catalog, out, Exporting(int8=True))
    assert shipped.quantisation.model_dump(exclude_none=True) == bill(case.out)["quantisation"]


def test_a_new_fp32_file_takes_the_old_int8_file_and_bill_away(again):
    case, out = again
    visdistill.export(case.folder, None, out, shape="64x64")
    assert [path.name for path in out.glob("[!.]*")] == ["model.onnx"]


def test_the_users_own_file_is_not_replaced(trained, tmp_path):
    (tmp_path / "model.int8.onnx").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        visdistill.export(trained("classification").folder, None, tmp_path)
    assert (tmp_path / "model.int8.onnx").read_text() == "mine"


def test_no_other_export_gets_in_before_the_bill_is_written(again, monkeypatch):
    case, out = again
    monkeypatch.setattr(evidence, "model_costs", lambda *_: visdistill.export(case.folder, None, out))
    with pytest.raises(UserError, match="Another command is writing"):
        visdistill.export(case.folder, case.data, out)


def test_fine_tuning_is_refused_where_labels_would_mean_other_classes(trained, tmp_path):
    case = trained("classification")
    model = copy.deepcopy(case.model)
    model.card = model.card.model_copy(update={"classes": model.card.classes[::-1]})
    with pytest.raises(UserError, match="in the data's order"):
        visdistill.export(model, case.data, tmp_path, qat=True, teacher=case.folder)


def tutor(case, out):
    job, teacher = tutor_for(case.model, case.folder, case.data, out, ExportSettings(device="cpu"), ())
    job.settings = job.settings.model_copy(update={"batch_size": 4, "checkpoint_seconds": 0})
    return job, teacher


def quantising(case):
    return Quantising(case.model, case.fp32, case.catalog, TrialImages.of(case.catalog, case.model.card))


@pytest.mark.parametrize("task", TASKS)
def test_the_fine_tuned_graph_answers_as_its_simulation(trained, tmp_path, task):
    case = trained(task)
    work = quantising(case)
    simulation = work.fine_tune(tutor(case, tmp_path), 1, 1000, tmp_path / "qat")
    scheme, search = simulation.learned(), work.search
    assert all(
        not torch.equal(scheme.layout.constants[w], search.layout.constants[w]) for w in scheme.int8[:3]
    )
    with torch.no_grad():
        simulated, exported = (
            [search.gauge.keep(model(view.pixels), view.real) for view in search.views]
            for model in (simulation.model, search.opened(write(scheme)))
        )
    assert search.gauge.drift(simulated, exported) < 0.8 * search.gauge.drift(search.expected, exported)


def test_fine_tuning_resumes_to_the_same_file(trained, tmp_path, monkeypatch):
    case = trained("classification")
    work, lessons = quantising(case), tutor(case, tmp_path)
    whole = write(work.fine_tune(lessons, 2, 1000, tmp_path / "whole").learned())
    unbroken, steps = Trainer.step, []

    def step(*arguments):
        steps.append(1)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return unbroken(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        work.fine_tune(lessons, 2, 1000, tmp_path / "cut")
    assert write(work.fine_tune(lessons, 2, 1000, tmp_path / "cut").learned()) == whole
    assert len(steps) == 1 + json.loads((tmp_path / "whole/training.json").read_text())["steps"]


@pytest.mark.parametrize(
    ("qat", "drops", "method"),
    [
        (None, (3, 0), "qat"),
        (False, (3, 0), "calibration"),
        (None, (0.1, 0), "calibration"),
        (True, (0.1, 0.2), "calibration"),
    ],
)
def test_fine_tuning_follows_a_miss_and_is_kept_only_if_better(again, monkeypatch, qat, drops, method):
    case, out = again
    losing(monkeypatch, *drops)
    settings = Exporting(int8=True, qat=qat, qat_epochs=0.5, max_drop=0.4)
    record = shipping.ship(case.model, case.catalog, out, settings, tutor(case, out)).quantisation
    assert (record.method, record.simulated_score is not None) == (method, method == "qat")
    assert not (out / ".qat").exists()
