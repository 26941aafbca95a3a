from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.training.lessons import lesson_for, needs_cuda
from visdistill.commands.steps.fitting import trainer_for
from visdistill.training.replay import never_varies

FALLING = {"schedule": "linear", "start": 4, "end": 1}
HALVED = {"schedule": "step", "start": 4, "end": 2}


def recipe(*terms, **more):
    return {"terms": list(terms), **more}


def trained(data, out, replaying, change=lambda lesson: None, **options):
    """The losses of 16 steps, the weights after them, and how many were replayed."""
    options = {"device": "cuda", "epochs": 8, "optimizer": "sgd", "cache": "off"} | options
    job, lesson = lesson_for(data, out, **options)
    change(lesson)
    lesson.fill_cache(0)
    trainer = trainer_for(job, lesson)
    trainer.replay = trainer.replay if replaying else None
    lesson.distiller.train()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        steps = [
            trainer.step([lesson.batches[step * job.parts + part] for part in range(job.parts)], step)
            for step in range(lesson.steps)
        ]
    losses = torch.stack([torch.stack([step.loss, *step.terms.values()]) for step in steps])
    return losses, lesson.model.state_dict(), trainer.replay and trainer.replay.replayed


@needs_cuda
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("segmentation", {}),
        ("segmentation", {"cache": "warp", "accumulate": 2}),
        ("segmentation", {"recipe": recipe({"loss": "hint", "share": 0.5, "normalize": "per_pixel"})}),
        ("segmentation", {"recipe": recipe({"loss": "cwd"}, {"loss": "pkd", "layers": ["last"]})}),
        ("segmentation", {"recipe": recipe({"loss": "multi_hint", "weight": 0.1}), "teacher_flip": True}),
        ("classification", {"cache": "views"}),
        ("classification", {"recipe": recipe({"loss": "kd", "temperature": HALVED})}),
    ],
)
def test_replayed_steps_learn_what_plain_ones_do(data_of, tmp_path, task, options):
    *replayed, count = trained(data_of(task), tmp_path, True, **options)
    *plain, _ = trained(data_of(task), tmp_path, False, **options)
    assert count >= 10
    torch.testing.assert_close(replayed, plain, atol=2e-3, rtol=2e-2)


@needs_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_replayed(streets, tmp_path, precision):
    losses, _, count = trained(streets, tmp_path, True, precision=precision)
    assert count >= 10
    torch.testing.assert_close(losses, trained(streets, tmp_path, False)[0], atol=0.05, rtol=0.05)


@needs_cuda
def test_a_step_is_not_replayed_if_its_numbers_move_or_it_reads_a_tensor(streets, tmp_path):
    def reading(lesson):
        lesson.model.net.register_forward_hook(lambda _, __, logits: logits + 0 * logits.max().item())

    falling = recipe({"loss": "pixel_kd", "temperature": FALLING})
    assert trained(streets, tmp_path, True, recipe=falling)[2] == 0
    assert trained(streets, tmp_path, True, reading)[2] == 0


@needs_cuda
def test_a_step_that_fills_the_gpu_is_not_replayed(streets, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: torch.cuda.mem_get_info()[1] // 2)
    assert trained(streets, tmp_path, True)[2] == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"recipe": "mgd"}, False),
        ({"recipe": recipe({"loss": "hint"}, loss_aware={"feature": "hint"})}, False),
        ({"student": nn.Conv2d(3, 9, 1)}, False),
    ],
)
def test_only_known_networks_and_stateless_terms_may_be_replayed(streets, tmp_path, options, expected):
    assert never_varies(lesson_for(streets, tmp_path, cache="off", **options)[1].distiller) == expected


def test_a_batch_lists_every_tensor_that_a_step_reads(streets, tmp_path):
    _, lesson = lesson_for(streets, tmp_path, cache="off")
    batch = replace(lesson.batches[0], teacher_signals={"logits": (logits := torch.zeros(1))})
    expected = [batch.images, batch.targets, batch.valid, batch.teacher_images, logits]
    assert list(map(id, batch.tensors())) == list(map(id, expected))
