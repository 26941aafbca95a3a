"""Loader workers, which every run on a GPU has by default."""

import multiprocessing
import os
import signal
import threading

import psutil
import pytest
import torch

from tests.safety.conftest import disk_with_room_for
from tests.training.lessons import exit_codes, lesson_for, on_linux, outcome, start, train
from visdistill import UserError
from visdistill.faults import explained
from visdistill.training import batches
from visdistill.training.feed import feeding
from visdistill.workers import made_ahead

pytestmark = on_linux


@pytest.mark.parametrize(("task", "cache"), [("segmentation", "warp"), ("detection", "views")])
def test_workers_change_no_weight(data_of, tmp_path, task, cache):
    def training(workers):
        options = {"cache": cache, "workers": workers}
        return start(train_with, data_of(task), tmp_path / str(workers), options)

    assert exit_codes(training(0), training(1)) == [0, 0]
    assert outcome(tmp_path / "0") == outcome(tmp_path / "1")


def train_with(data, out, options):
    train(data, out, **options)


def train_on_views_that_depend_on_the_threads(data, out):
    """Real ones do so in their last bit: a power is rounded otherwise where a thread's stretch ends."""
    torch.set_num_threads(2)
    batches.degrade = lambda _, images, __: images.add_(torch.get_num_threads())
    train(data, out, cache="views", workers=1, epochs=0.5)


def test_workers_find_the_views_that_were_cached_for_them(data_of, tmp_path):
    data = data_of("classification")
    assert exit_codes(start(train_on_views_that_depend_on_the_threads, data, tmp_path)) == [0]


def hold_a_batch_of_boxes(data, out):
    job, lesson = lesson_for(data, out, cache="off", batch_size=32)
    with feeding(lesson.batches, range(2), 1, 1, job.device) as steps:
        held, before = [next(steps)], psutil.Process().num_fds()
        held.append(next(steps))
        assert psutil.Process().num_fds() - before < 10


def test_boxes_do_not_use_up_the_open_files(data_of, tmp_path):
    assert exit_codes(start(hold_a_batch_of_boxes, data_of("detection"), tmp_path)) == [0]


def outgrow_the_shared_memory():
    with (
        pytest.raises(UserError, match="shared memory is full"),
        explained(),
        disk_with_room_for(2**16),
        made_ahead(torch.ones, [2**20], workers=1) as made,
    ):
        next(made)


def test_full_shared_memory_is_an_error_and_no_endless_wait():
    assert exit_codes(start(outgrow_the_shared_memory)) == [0]


def die_with_a_stuck_worker(pipe):
    def stick(index):
        if index:
            threading.Event().wait()
        return os.getpid()

    with made_ahead(stick, range(2), workers=1) as made:
        pipe.send(next(made))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_ends_with_a_killed_parent():
    ours, theirs = multiprocessing.Pipe()
    parent = start(die_with_a_stuck_worker, theirs)
    theirs.close()
    worker = ours.recv()
    # The worker holds the pipe's other end for as long as it lives.
    if not (ended := ours.poll(120)):
        os.kill(worker, signal.SIGKILL)
    assert ended and exit_codes(parent) == [-signal.SIGKILL]
