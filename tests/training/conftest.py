from functools import cache

import pytest

from visdistill.data.synthetic import write_demo_data


@pytest.fixture(scope="session")
def data_of(tmp_path_factory):
    @cache
    def write(task):
        folder = tmp_path_factory.mktemp(task)
        write_demo_data(task, folder, labelled=8, unlabelled=0, val=5, size=(64, 80))
        return folder

    return write


@pytest.fixture(scope="session")
def streets(data_of):
    return data_of("segmentation")
