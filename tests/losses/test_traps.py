"""Places where published code goes wrong."""

import pytest
import torch
import torch.nn.functional as F

from tests.losses.calls import value_and_gradient
from visdistill import losses
from visdistill.errors import UserError


def test_at_keeps_its_size_as_maps_grow():
    small, large = (losses.at(*torch.randn(2, 8, 4, side, side).half()) for side in (7, 128))
    assert 0.3 < large < 1 and small / large == pytest.approx(1, abs=0.2)


def test_l2_ssim_does_not_take_a_negated_map_for_a_match():
    teacher = torch.randn(2, 4, 8, 8) + 1
    assert losses.l2_ssim(-teacher, teacher, alpha=0) < 0.01
    assert losses.l2_ssim(-teacher, teacher) > 1


def test_l2_ssim_in_fp16_with_large_activations_and_dead_channels():
    student, teacher = (torch.randn(2, 2, 4, 32, 32) * 5 + 20).half()
    student[:, 0] = teacher[:, 0] = 0
    value, gradient = value_and_gradient(losses.l2_ssim, student, teacher)
    assert value.isfinite() and gradient.isfinite().all()
    assert losses.l2_ssim(student[:, :1], teacher[:, :1]) == 0


def test_fgd_places_boxes_by_the_padded_size():
    # An image 32 wide, padded to 64: its box ends at column 4 of 8, and would reach column 7 if unpadded.
    module = losses.FGD(2, 2, alpha=1, beta=0, gamma=0, lam=0)
    boxes = [torch.tensor([[16.0, 0.0, 32.0, 8.0]])]
    _, gradient = value_and_gradient(lambda s, t: module(s, t, boxes, (32, 64)), *torch.randn(2, 1, 2, 4, 8))
    expected = torch.zeros(4, 8, dtype=torch.bool)
    expected[0:2, 2:5] = True
    assert torch.equal(gradient[0, 0] != 0, expected)


def test_roi_kd_without_proposals_is_zero():
    assert losses.roi_kd(torch.zeros(0, 5), torch.zeros(0, 5), torch.zeros(0)) == 0


def test_seg_ce_skips_255_and_survives_a_batch_of_it():
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    labels[0] = 255
    torch.testing.assert_close(losses.seg_ce(logits, labels), F.cross_entropy(logits[1:], labels[1:]))
    assert losses.seg_ce(logits[:1], labels[:1]) == 0


def test_pixel_kd_depends_on_neither_batch_size_nor_teacher_entropy():
    student, teacher = torch.randn(2, 1, 5, 4, 4)
    repeated = losses.pixel_kd(student.expand(8, -1, -1, -1), teacher.expand(8, -1, -1, -1))
    torch.testing.assert_close(repeated, losses.pixel_kd(student, teacher))
    assert losses.pixel_kd(teacher, teacher) == 0


def test_pairwise_keeps_the_gradient_through_the_norm():
    # Cosines ignore length, so the true gradient has no part along the features themselves.
    student, teacher = torch.randn(2, 2, 4, 6, 6, dtype=torch.float64)
    _, gradient = value_and_gradient(losses.pairwise, student, teacher)
    assert (gradient * student).sum().abs() < 1e-12 < gradient.abs().sum()


@pytest.mark.parametrize("size", [(65, 65), (45, 60), (3, 17), (1, 1)])
def test_the_critic_takes_any_size_and_scores_each_image_on_its_own(size):
    logits = torch.randn(3, 5, *size, requires_grad=True)
    scores = losses.Critic(5, width=2).train()(logits)
    scores[0].backward()
    assert scores.shape == (3,) and logits.grad[0].any() and not logits.grad[1:].any()


def test_csn_kl_does_not_grow_with_channels():
    narrow, wide = (losses.csn_kl(*torch.randn(2, 4, 1, channels, 16, 16)) for channels in (32, 256))
    assert wide < 2 and wide / narrow == pytest.approx(1, abs=0.1)


def test_csn_kl_is_zero_on_identical_maps_and_finite_on_sparse_fp16():
    maps = torch.randn(4, 1, 4, 64, 128)
    assert losses.csn_kl(maps, maps) == 0
    value, gradient = value_and_gradient(losses.csn_kl, *((x - 2).relu().half() for x in (maps, -maps)))
    assert value.isfinite() and gradient.isfinite().all()


def test_csn_kl_refuses_unmatched_branches():
    maps = list(torch.randn(4, 1, 4, 3, 3))
    with pytest.raises(UserError, match="3 student maps and 4 teacher maps"):
        losses.csn_kl(maps[:3], maps)
    with pytest.raises(UserError, match="4 weights for 3 pairs"):
        losses.csn_kl(maps[:3], maps[:3])


def test_wasserstein_grows_with_the_distance_moved():
    def cost(shift, distance):
        scores = 50 * torch.eye(16)[None]
        return losses.sinkhorn_scores(scores.roll(shift, 2), scores, distance=distance, key_grid=(1, 16))

    assert cost(1, "squared").item() == cost(8, "squared").item() == pytest.approx(2)
    assert cost(8, "wasserstein") == pytest.approx(0.5)
    assert cost(1, "wasserstein") < 0.125


def test_sinkhorn_scales_scores_by_the_root_of_the_width():
    q, k = torch.randn(2, 1, 6, 4)
    # Four copies of the channels at 1/√2 give the same scores only after the division by √d.
    wide_q, wide_k = (x.repeat(1, 1, 4) / 2**0.5 for x in (q, k))
    assert losses.sinkhorn_attention(q, k, wide_q, wide_k) < 1e-10


def test_sinkhorn_survives_a_column_that_underflows():
    scores = torch.randn(1, 6, 6)
    scores[..., 0] = -1e4
    plan = losses.sinkhorn(scores)
    torch.testing.assert_close(plan.sum(2), torch.ones(1, 6))
    torch.testing.assert_close(plan.sum(1), torch.ones(1, 6), atol=0.05, rtol=0)


def test_descending_nir_raises_the_correlation():
    band, features = torch.randn(1, 1, 8, 8), torch.randn(1, 1, 8, 8)
    for _ in range(20):
        features = features - 10 * value_and_gradient(losses.nir, features, band)[1]
    assert torch.corrcoef(torch.cat([features, band]).flatten(1))[0, 1].abs() > 0.95


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_nir_is_zero_for_a_perfect_copy_at_any_batch_size(batch):
    band = torch.randn(batch, 1, 2, 3)
    assert losses.nir(band * torch.tensor([1.0, -2.0, 3.0])[:, None, None], band).abs() < 1e-6
