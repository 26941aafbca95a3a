import pytest
import torch
from torch.nn import functional as F

from visdistill.losses.supervised import ce_dice, soft_ce


def test_ce_dice_equals_the_full_resolution_loss_of_repeated_logits():
    generator = torch.Generator().manual_seed(0)
    logits, labels = (
        torch.randn(2, 4, 3, 5, generator=generator),
        torch.randint(-1, 3, (2, 12, 20), generator=generator),
    )
    full = F.interpolate(logits, scale_factor=4).permute(0, 2, 3, 1)[labels >= 0]
    p, truth = full.softmax(1)[:, :3], F.one_hot(labels[labels >= 0])
    dice = 2 * (p * truth).sum(0) / (p + truth).sum(0)
    assert ce_dice(logits, labels) == pytest.approx(
        F.cross_entropy(full, labels[labels >= 0]) + 1 - dice.mean()
    )


def test_nothing_labelled_gives_zero_with_a_graph():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    loss = ce_dice(logits, torch.full((2, 8, 8), -1)) + soft_ce(logits[..., 0, 0], torch.zeros(2, 3), 0.1)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_unlabelled_rows_do_not_dilute_cross_entropy():
    logits, targets = torch.randn(3, 4), torch.eye(4)[:3] * torch.tensor([[1], [1], [0]])
    assert soft_ce(logits, targets) == pytest.approx(F.cross_entropy(logits[:2], torch.tensor([0, 1])))
