"""Tiny real lessons, and processes to run them in."""

import json
import multiprocessing
import os
import sys

import pytest
import torch
from safetensors.torch import load_file

from visdistill.commands.steps.building import build
from visdistill.commands.steps.fitting import fit
from visdistill.commands.steps.lesson import distillation
from visdistill.commands.steps.planning import plan
from visdistill.config.settings import DistillSettings

TINY = {
    "teacher": "tiny_wide",
    "student": "tiny",
    "epochs": 2,
    "batch_size": 4,
    "size": "64x64",
    "device": "cpu",
    "precision": "fp32",
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="it forks, signals or names the loopback device"
)


def lesson_for(data, out, **options):
    """8 labelled images, so 2 steps an epoch. The teacher is untrained, which teaches as well as any."""
    job = plan(DistillSettings, data, out, None, (), TINY | options)
    student, teacher = build(job, "student"), build(job, "teacher").eval()
    torch.manual_seed(0)
    return job, distillation(job, student, teacher)


def with_dropout(lesson):
    """Makes the weights depend on the process's random state."""
    first = next(layer for layer in lesson.model.modules() if isinstance(layer, torch.nn.Conv2d))
    first.register_forward_hook(lambda layer, _, maps: torch.dropout(maps, 0.2, layer.training))


def train(data, out, after_step=lambda step: None, **options):
    job, lesson = lesson_for(data, out, **options)
    job.freeze()
    with_dropout(lesson)
    advance = lesson.distiller.advance
    lesson.distiller.advance = lambda: (advance(), after_step(lesson.distiller.steps_done))
    fit(job, lesson, out, "Student")
    return lesson


def outcome(folder):
    """All that an interruption must not change."""
    weights = {
        name: value.numpy().tobytes() for name, value in load_file(folder / "model.safetensors").items()
    }
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    return weights, [(line["step"], line["loss"], line["terms"], line["shares"]) for line in lines]


def start(function, *arguments):
    """A process from a server that has imported torch once for all of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["visdistill.commands.distill", "torch._dynamo", "pytest"])
    process = context.Process(target=_with_one_thread, args=(function, *arguments))
    process.start()
    return process


def _with_one_thread(function, *arguments):
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    function(*arguments)


def exit_codes(*processes):
    """`None` for one that hangs."""
    for process in processes:
        process.join(300)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes
