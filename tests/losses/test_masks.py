"""Masks and ignored labels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.losses.calls import halves, value_and_gradient
from visdistill import losses

MASKED = {
    "pixel_kd": losses.pixel_kd,
    "edge_kd": lambda s, t, mask=None: losses.edge_kd(s, t, halves(s.mT).mT, radius=1, mask=mask),
    "dist": losses.dist,
    "cwd": losses.cwd,
    "csn_kl": lambda s, t, mask=None: losses.csn_kl([s], [t], [1.0], mask),
    "hint": losses.hint,
    "hint per_channel": partial(losses.hint, normalize="per_channel"),
    "hint per_pixel": partial(losses.hint, normalize="per_pixel"),
    "pkd": losses.pkd,
}
every_masked_loss = pytest.mark.parametrize("call", MASKED.values(), ids=MASKED)


@pytest.fixture
def pair():
    return tuple(torch.randn(2, 3, 4, 6, 8, dtype=torch.float64))


@every_masked_loss
@pytest.mark.parametrize("scale", [1, 4])
def test_masking_equals_cropping(call, pair, scale):
    student, teacher = pair
    mask = torch.zeros(3, 6 * scale, 8 * scale, dtype=torch.bool)
    mask[1:, :, 3 * scale :] = True
    student[..., :3], teacher[..., :3] = 5e3, -5e3
    value, gradient = value_and_gradient(partial(call, mask=mask), student, teacher)
    expected, cropped = value_and_gradient(call, student[1:, ..., 3:], teacher[1:, ..., 3:])
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(gradient, F.pad(cropped, (3, 0, 0, 0, 0, 0, 1, 0)))


@every_masked_loss
def test_a_fine_mask_becomes_fractional_weights(call, pair):
    every_other_column = (torch.arange(16) % 2 == 0).expand(3, 6, 16).clone()
    every_other_column[..., 8:] = True
    weights = torch.tensor([0.5] * 4 + [1.0] * 4).expand(3, 6, 8)
    torch.testing.assert_close(call(*pair, mask=every_other_column), call(*pair, mask=weights))
    assert call(*pair, mask=weights) != call(*pair)


@every_masked_loss
def test_an_empty_mask_gives_zero_and_no_gradient(call, pair):
    value, gradient = value_and_gradient(partial(call, mask=torch.zeros(3, 6, 8, dtype=torch.bool)), *pair)
    assert value == 0 and not gradient.any()


LABELLED = {
    "seg_ce": lambda s, t, labels: losses.seg_ce(s, labels, aux_logits=s),
    "pixel_kd": losses.pixel_kd,
    "edge_kd": losses.edge_kd,
    "dkd": losses.dkd,
}


@pytest.mark.parametrize("call", LABELLED.values(), ids=LABELLED)
@pytest.mark.parametrize("label", [255, -1])
def test_all_pixels_ignored(call, label, pair):
    value, gradient = value_and_gradient(partial(call, labels=torch.full((3, 6, 8), label)), *pair)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("call", LABELLED.values(), ids=LABELLED)
def test_negative_and_byte_labels_mean_the_same_as_255(call, pair):
    labels = torch.randint(-1, 4, (3, 6, 8))
    torch.testing.assert_close(call(*pair, labels), call(*pair, labels.where(labels >= 0, 255).byte()))


@pytest.mark.parametrize("call", LABELLED.values(), ids=LABELLED)
def test_255_is_learned_when_it_is_a_class(call):
    student, teacher = torch.randn(2, 1, 300, 1, 2)
    _, gradient = value_and_gradient(partial(call, labels=torch.tensor([[[255, 7]]])), student, teacher)
    assert gradient[..., 0].any()


def test_pixel_kd_combines_labels_and_mask(pair):
    labelled, shown = torch.rand(2, 3, 12, 16) > 0.3
    both = losses.pixel_kd(*pair, labelled.long() - 1, mask=shown)
    torch.testing.assert_close(both, losses.pixel_kd(*pair, mask=labelled & shown))


def test_unlabelled_rows_learn_from_the_teacher_alone():
    student, teacher = torch.randn(2, 4, 5)
    labels = torch.tensor([1, 2, -1, -1])
    expected = 0.1 * F.cross_entropy(student[:2], labels[:2]) + 0.9 * losses.kd(student, teacher)
    torch.testing.assert_close(losses.kd_total(student, teacher, labels), expected)
