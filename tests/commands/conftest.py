from types import SimpleNamespace

import pytest

import visdistill
from visdistill.data.synthetic import write_demo_data

TASKS = ["segmentation", "classification", "detection"]
QUICK = {"epochs": 2, "batch_size": 4, "size": "64x64", "device": "cpu"}


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """For a task: generated data and a briefly trained teacher, made once."""
    made = {}

    def prepare(task):
        if task not in made:
            root = tmp_path_factory.mktemp(task)
            write_demo_data(task, root / "data", labelled=16, unlabelled=0, val=8, size=(64, 80))
            results = visdistill.train(
                root / "data", root / "teacher", model="tiny_wide", **QUICK | {"epochs": 8}
            )
            made[task] = SimpleNamespace(
                task=task, data=root / "data", teacher=root / "teacher", results=results
            )
        return made[task]

    return prepare


@pytest.fixture(params=TASKS)
def case(request, prepared):
    return prepared(request.param)


@pytest.fixture
def streets(prepared):
    return prepared("segmentation")
