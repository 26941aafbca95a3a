"""Small trained models with their exports, each made once for all the tests of export and int8."""

from types import SimpleNamespace

import pytest

import visdistill
from visdistill.commands.steps.opening import open_usable
from visdistill.data.synthetic import write_demo_data
from visdistill.models.folder import load_model

TASKS = ["segmentation", "classification", "detection"]
_made = {}


@pytest.fixture
def trained(tmp_path_factory):
    def train(task):
        if task not in _made:
            root = tmp_path_factory.mktemp(task)
            write_demo_data(task, root / "data", labelled=24, unlabelled=0, val=8, size=(64, 80))
            options = {"epochs": 6, "batch_size": 4, "size": "64x64", "device": "cpu", "learning_rate": 8e-3}
            visdistill.train(root / "data", root / "model", model="tiny", **options)
            _made[task] = SimpleNamespace(
                data=root / "data",
                catalog=open_usable(root / "data", task),
                folder=root / "model",
                model=load_model(root / "model"),
                fp32=visdistill.export(root / "model", root / "data", root / "export", int8=True),
                out=root / "export",
            )
        return _made[task]

    return train
