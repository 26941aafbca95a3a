import copy
import multiprocessing
import pickle
import platform
import subprocess
import sys
from functools import partial

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from tests.training.lessons import lesson_for, needs_cuda, outcome, train
from visdistill import UserError, ranks, workers
from visdistill.commands.steps.fitting import trainer_for
from visdistill.training import feed, memory
from visdistill.training.hardware import choose_device
from visdistill.training.joint_norm import joint_statistics
from visdistill.training.optimiser import Optimisation

TASKS = ["segmentation", "classification", "detection"]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def gradient_of(data, out, parts):
    job, lesson = lesson_for(data, out, cache="off", clip=1e9, accumulate=2)
    lesson.distiller.train()
    step = trainer_for(job, lesson).step([lesson.batches[part] for part in parts], 0)
    return step.loss, [weight.grad for weight in lesson.model.parameters()]


def test_accumulation_averages_the_parts(data_of, tmp_path):
    both, first, second = (gradient_of(data_of("classification"), tmp_path, p) for p in ([0, 1], [0], [1]))
    torch.testing.assert_close(both[0], (first[0] + second[0]) / 2)
    torch.testing.assert_close(both[1], [(a + b) / 2 for a, b in zip(first[1], second[1], strict=True)])


def test_a_step_on_a_cpu_takes_the_quick_route_through_dilated_layers(streets, tmp_path):
    routes, dilated = [], nn.Conv2d(3, 3, 3, padding=2, dilation=2)
    job, lesson = lesson_for(streets, tmp_path, cache="off")
    lesson.model.net = nn.Sequential(dilated, lesson.model.net).train()
    dilated.register_forward_hook(lambda _, __, maps: routes.append(type(maps.grad_fn).__name__))
    trainer_for(job, lesson).step(lesson.batches[0], 0)
    assert routes == ["_ConvolutionBackward"] and dilated.weight.grad.any()


def test_an_epoch_of_accumulated_steps_shows_each_image_once(streets, tmp_path):
    job, lesson = lesson_for(streets, tmp_path, cache="off", accumulate=2)
    with feed.feeding(lesson.batches, range(2), job.parts, 0, job.device) as steps:
        seen = [[batch.origins[0].indices for batch in parts] for parts in steps]
    assert torch.tensor(seen).shape == (2, 2, 2)
    assert sorted(torch.tensor(seen).flatten().tolist()) == list(range(8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("norm", "shape"),
    [(BatchNormAct2d(3), (4, 3, 5, 5)), (nn.BatchNorm1d(3, affine=False, momentum=None), (16, 3))],
)
def test_joint_batch_norm_on_one_process_is_torchs(norm, shape, dtype, device):
    torch.manual_seed(0)
    maps, slope = (torch.randn(shape, device=device).mul(2).add(1).to(dtype) for _ in range(2))

    def results(joint):
        layer, x = copy.deepcopy(norm).to(device), maps.clone().requires_grad_()
        with joint_statistics([layer] * joint):
            (y := layer(x)).backward(slope)
        assert (
            "forward" not in vars(layer)
            and ("Normalise" in repr((y.grad_fn, *y.grad_fn.next_functions))) == joint
        )
        return y, x.grad, [weight.grad for weight in layer.parameters()], list(layer.buffers())

    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(results(True), results(False), atol=tolerance, rtol=tolerance)


class NoWaiting(TorchFunctionMode):
    """Refuses what would make the host wait for a GPU."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__float__", "__int__")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in self.READS
        if func.__name__ == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            assert not any(torch.is_tensor(index) and index.dtype == torch.bool for index in indices)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", TASKS)
def test_a_default_step_never_reads_a_tensor_on_the_host(data_of, tmp_path, task, device):
    job, lesson = lesson_for(data_of(task), tmp_path, cache="views", device=device, precision="fp16")
    lesson.cache.fill(lesson.teach)
    trainer, batch = trainer_for(job, lesson), lesson.batches[0]
    lesson.distiller.train()
    trainer.step(batch, 0)  # It measures the terms' shares, which later steps seldom do.
    try:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        with NoWaiting():
            step = trainer.step(batch, 1)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert step.loss.isfinite()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_skipped_first_step_and_a_late_gradient_leave_the_optimiser_sound(name, device):
    def after(gradients):
        weights = [nn.Parameter(torch.ones(64, device=device)) for _ in range(2)]
        optimizer = Optimisation(10, name, 0.1, 0.1, 0, 1).build(weights, [])
        scaler = torch.amp.GradScaler(device)
        for factor, used in gradients:
            optimizer.zero_grad()
            scaler.scale(factor * sum(weights[:used]).sum()).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return weights

    torch.testing.assert_close(after([(torch.inf, 1), (1, 1), (1, 2)]), after([(1, 1), (1, 2)]))


@needs_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", TASKS)
def test_a_gpu_trains_with_workers_and_a_cpu_continues(data_of, tmp_path, task, precision):
    options = {"epochs": 8, "precision": precision, "checkpoint_seconds": 0}
    with pytest.raises(ZeroDivisionError):
        train(data_of(task), tmp_path, lambda step: 1 / (15 - step), device="cuda", workers=2, **options)
    train(data_of(task), tmp_path, **options)
    assert [line[0] for line in outcome(tmp_path)[1]] == list(range(1, 17))


@needs_cuda
@pytest.mark.parametrize("task", TASKS)
def test_a_step_through_nccl_gives_the_plain_gradients(data_of, tmp_path, monkeypatch, task):
    """NCCL allows one process on a GPU, so that one is made to take the path of several."""

    def gradients(processes):
        job, lesson = lesson_for(data_of(task), tmp_path, cache="off", device="cuda")
        with monkeypatch.context() as patch:
            patch.setattr(ranks, "world_size", lambda: processes)
            trainer = trainer_for(job, lesson)
        with ranks._setting("pooled", processes > 1), torch.backends.cudnn.flags(True, allow_tf32=False):
            trainer.step(lesson.batches[0], 0)
        return [weight.grad for weight in lesson.distiller.parameters()]

    plain = gradients(1)
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", f"file://{tmp_path}/at", rank=0, world_size=1)
    try:
        torch.testing.assert_close(gradients(2), plain, atol=1e-3, rtol=1e-2)
    finally:
        torch.distributed.destroy_process_group()


def test_each_process_takes_the_gpu_of_its_local_rank(monkeypatch):
    current = []
    monkeypatch.setattr(ranks, "launched", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [choose_device("auto")] == current == [torch.device("cuda:1")]
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        choose_device("cuda:0")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UserError, match="one process for each GPU"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(("task", "cache"), list(zip(TASKS, ["warp", "views", "off"], strict=True)))
def test_batches_survive_pickling(data_of, tmp_path, task, cache):
    _, lesson = lesson_for(data_of(task), tmp_path, cache=cache)
    if lesson.cache:
        lesson.cache.fill(lesson.teach)
    copied, batch = pickle.loads(pickle.dumps(lesson.batches))[1], lesson.batches[1]
    torch.testing.assert_close((copied.images, copied.teacher_signals), (batch.images, batch.teacher_signals))


def test_a_spawned_worker_brings_the_same_batches_and_a_plain_error(streets, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "DataLoader", partial(DataLoader, multiprocessing_context="spawn"))
    job, lesson = lesson_for(streets, tmp_path)
    lesson.cache.fill(lesson.teach)
    expected, later = lesson.batches[0], lesson.batches[1].origins[0].indices[0]
    lesson.cache._store._path(lesson.cache._key(later)).unlink()
    others = set(multiprocessing.active_children())
    with feed.feeding(lesson.batches, range(4), 1, 1, job.device) as steps:
        (batch,) = next(steps)
        with pytest.raises(UserError, match=r"^The cache file"):
            next(steps)
    torch.testing.assert_close(batch.teacher_signals, expected.teacher_signals)
    assert set(multiprocessing.active_children()) == others


MEMORY_SCRIPT = """
import resource, runpy, sys
keeping_freed_memory = runpy.run_path(sys.argv[1])["keeping_freed_memory"]
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() // 2**20
def kept():
    before = resident()
    len(b"x" * (size := 2**27))
    return resident() - before
start = resident()
with keeping_freed_memory():
    with keeping_freed_memory():
        pass
    assert kept() > 100
assert resident() - start < 20 and kept() < 20
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
def test_freed_memory_is_kept_and_then_handed_back():
    subprocess.run([sys.executable, "-P", "-c", MEMORY_SCRIPT, memory.__file__], check=True, env={})
