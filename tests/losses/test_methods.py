"""What is particular to one method."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.losses.calls import value_and_gradient
from visdistill import losses
from visdistill.errors import UserError


def test_dkd_with_two_classes_is_kd():
    student, teacher = torch.randn(2, 6, 2) * 200
    dkd = value_and_gradient(partial(losses.dkd, labels=torch.arange(6) % 2), student, teacher)
    torch.testing.assert_close(dkd, value_and_gradient(losses.kd, student, teacher))


def test_dist_on_one_row_omits_the_intra_term():
    student, teacher = torch.randn(2, 1, 5)
    assert losses.dist(student, teacher) == losses.dist(student, teacher, intra=0)


def test_constant_input_has_no_correlation():
    varied, constant = torch.randn(2, 3, 5, 7), torch.full((2, 3, 5, 7), 0.3)
    assert losses.dist(constant, varied).item() == pytest.approx(2)
    assert losses.pkd(constant, 7 * constant) == 0
    assert losses.nir(constant, varied[:, :1]) == losses.nir(varied, torch.full((2, 1, 33, 47), 3000.1)) == 1


def test_pkd_sums_over_levels():
    fine, coarse = torch.randn(2, 2, 3, 4, 4), torch.randn(2, 2, 3, 2, 2)
    assert losses.pkd(*zip(fine, coarse, strict=True)) == losses.pkd(*fine) + losses.pkd(*coarse)


def test_binary_kd_is_a_two_class_kd_for_each_class():
    student, teacher = torch.randn(2, 6, 3, dtype=torch.float64) * 3
    weights = torch.rand(6)
    pairs = (torch.stack([z, torch.zeros_like(z)], 1) for z in (student, teacher))
    expected = 3 * losses.kd(*pairs, 2.0, weights[:, None].expand(6, 3))
    torch.testing.assert_close(losses.binary_kd(student, teacher, 2.0, weights), expected)


@pytest.mark.parametrize("shape", [(4, 5), (2, 5, 3, 2)])
def test_map_classes_adds_the_probabilities_of_a_set(shape):
    logits, sets = torch.randn(shape) * 100, [[4], [0, 2], [3, 1]]
    expected = torch.stack([(logits / 2).softmax(1)[:, s].sum(1) for s in sets], 1)
    torch.testing.assert_close((losses.map_classes(logits, sets, 2) / 2).softmax(1), expected)


def test_map_classes_trains_after_a_validation_pass():
    logits, sets = torch.randn(2, 9, requires_grad=True), [[8, 1], [5]]
    with torch.inference_mode():
        losses.map_classes(logits, sets)
    losses.map_classes(logits, sets).sum().backward()
    assert logits.grad[0].nonzero().flatten().tolist() == [1, 5, 8]


def test_one_group_leaves_only_the_inner_term():
    student, teacher = torch.randn(2, 4, 3)
    assert losses.grouped_kd(student, teacher, [7, 7, 7]) == 2 * losses.kd(student, teacher)


@pytest.mark.parametrize("confidence", [2, 20])
def test_find_groups_recovers_the_classes_that_get_confused(confidence):
    family, labels = torch.arange(12) % 3, torch.arange(120) % 12
    logits = confidence * F.one_hot(labels) + 5 * (family[labels, None] == family) + torch.randn(120, 12) / 4
    groups = torch.tensor(losses.find_groups(logits.softmax(1), labels, clusters=3))
    assert torch.equal(groups[:, None] == groups, family[:, None] == family)


@pytest.mark.parametrize("shape", [(3,), (3, 6)])
def test_hint_adapts_vectors_and_tokens(shape):
    student, teacher, adapter = torch.randn(*shape, 2), torch.randn(*shape, 5), torch.nn.Linear(2, 5)
    value = losses.hint(student, teacher, adapter_weight=adapter.weight, adapter_bias=adapter.bias)
    torch.testing.assert_close(value, F.mse_loss(adapter(student), teacher))


@pytest.mark.parametrize("radius", [1, 2, 3, 8])
def test_edge_band_against_its_definition(radius):
    labels = torch.randint(-1, 3, (2, 3, 3)).repeat_interleave(5, 1).repeat_interleave(7, 2)
    windows = F.pad(labels, (radius,) * 4, value=-1).unfold(1, 2 * radius + 1, 1).unfold(2, 2 * radius + 1, 1)
    other = (windows >= 0) & (windows != labels[..., None, None])
    assert torch.equal(losses.edge_band(labels, radius), other.any((3, 4)) & (labels >= 0))


def test_edge_kd_in_chunks_equals_pixel_kd_on_the_band():
    student, teacher = torch.randn(2, 3, 80, 100), torch.randn(2, 3, 160, 200)
    labels = torch.randint(3, (2, 20, 25)).repeat_interleave(16, 1).repeat_interleave(16, 2)
    band = losses.edge_band(labels, 4)
    assert band.sum() / 4 > losses.edges.SMALLEST_CHUNK
    torch.testing.assert_close(
        value_and_gradient(lambda s, t: 1e4 * losses.edge_kd(s, t, labels, radius=4), student, teacher),
        value_and_gradient(
            lambda s, t: 1e4 * losses.pixel_kd(s, t, temperature=2, mask=band), student, teacher
        ),
    )


def test_pairwise_without_the_full_matrix_equals_the_definition():
    student, teacher = torch.randn(2, 3, 8, 9), torch.randn(2, 5, 8, 9)
    s, t = (F.normalize(x.flatten(2), dim=1) for x in (student, teacher))
    torch.testing.assert_close(losses.pairwise(student, teacher, window=1), F.mse_loss(s.mT @ s, t.mT @ t))
    assert losses.pairwise(student, teacher, scale=0.5) == losses.pairwise(student, teacher, window=(4, 4))


def test_sinkhorn_pools_to_the_smaller_grid_and_then_to_its_limit():
    q, k, teacher_q, teacher_k = (torch.randn(1, 3, *grid) for grid in [(8, 8), (2, 2), (4, 4), (4, 4)])
    pool = F.avg_pool2d
    expected = losses.sinkhorn_attention(pool(q, 2), k, teacher_q, pool(teacher_k, 2))
    torch.testing.assert_close(losses.sinkhorn_attention(q, k, teacher_q, teacher_k), expected)
    limited = losses.sinkhorn_attention(pool(q, 4), k, pool(teacher_q, 2), pool(teacher_k, 2))
    torch.testing.assert_close(losses.sinkhorn_attention(q, k, teacher_q, teacher_k, max_scores=16), limited)


def test_spectral_with_one_cluster_is_zero():
    student, teacher = torch.randn(2, 2, 4, 20, 23)
    assert losses.spectral(student, teacher, clusters=1) == 0
    assert losses.spectral(student, teacher[..., :1, :1].expand_as(teacher)) == 0


@pytest.mark.parametrize(("mode", "shared_axes"), [("spatial", (1,)), ("channel", (2, 3))])
def test_mgd_masks_the_stated_share(mode, shared_axes):
    ones = torch.ones(32, 64, 8, 8)
    _, gradient = value_and_gradient(partial(losses.mgd, generator=lambda x: x, mode=mode), ones, 0 * ones)
    kept = gradient != 0
    assert kept.float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(kept.all(shared_axes), kept.any(shared_axes))


def test_fgd_without_boxes_or_without_background():
    maps, whole = torch.randn(2, 1, 4, 4, 4), torch.tensor([[-50.0, -50.0, 90.0, 90.0]])
    foreground = losses.FGD(4, 4, beta=0, gamma=0, lam=0)
    assert foreground(*maps, [torch.zeros(0, 4)], (32, 32)) == 0
    assert foreground(*maps, [whole], (32, 32)) == foreground(*maps, [whole.clamp(0, 32)], (32, 32)) > 0
    assert losses.FGD(4, 4, alpha=0, gamma=0, lam=0)(*maps, [whole], (32, 32)) == 0


def test_fgd_trains_the_adapter_and_both_context_blocks():
    module = losses.FGD(3, 4)
    module(torch.randn(1, 3, 4, 4), torch.randn(1, 4, 4, 4), [torch.zeros(0, 4)], (32, 32)).backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    layers = module.adapter, module.context_student.expand, module.context_teacher.expand
    assert all(layer.bias.grad.any() for layer in layers)


def test_the_student_term_leaves_the_critic_alone():
    critic = losses.Critic(3, image_channels=4, width=2)
    student = torch.randn(2, 3, 4, 4, requires_grad=True)
    scorer = partial(critic, image=torch.rand(2, 4, 32, 32))
    losses.holistic_student(student, torch.randn(2, 3, 8, 8), scorer).backward()
    assert student.grad.any() and all(parameter.grad is None for parameter in critic.parameters())


ROWS, MAPS = torch.zeros(2, 4), torch.zeros(2, 4, 3, 3)
TOKENS = torch.zeros(2, 6, 4)
MISTAKES = {
    r"\(2, 3\) does not fit the teacher's \(2, 4\)": lambda: losses.kd(ROWS[:, :3], ROWS),
    r"\(0, 4\) does not fit": lambda: losses.kd(ROWS[:0], ROWS),
    r"\(1, 4, 3, 3\) does not fit the teacher's \(2, 4, 3, 3\)": lambda: losses.at(MAPS[:1], MAPS),
    r"\(2, 1, 3, 3\) does not fit": lambda: losses.hint(MAPS[:, :1], MAPS),
    r"\(2, 1\) of weights": lambda: losses.roi_kd(ROWS, ROWS, ROWS[:, :1]),
    r"\(2, 4, 3, 3\) of mask": lambda: losses.cwd(MAPS, MAPS, mask=MAPS),
    "temperature is 0": lambda: losses.kd(ROWS, ROWS, temperature=0),
    "Did you mean 'per_pixel'": lambda: losses.hint(MAPS, MAPS, "per-pixel"),
    "at least 2": lambda: losses.map_classes(ROWS, [[0, 1]]),
    "set 1 is empty": lambda: losses.map_classes(ROWS, [[0], []]),
    r"\[1\] more than once": lambda: losses.map_classes(ROWS, [[0, 1], [1]]),
    "classes 0 to 3": lambda: losses.map_classes(ROWS, [[0], [4]]),
    "2 student_sets and 3": lambda: losses.mapped_kd(ROWS, ROWS, [[0], [1]], [[0], [1], [2]]),
    "3 entries for 4 classes": lambda: losses.grouped_kd(ROWS, ROWS, [0, 0, 1]),
    "got only one": lambda: losses.csn_kl([MAPS[:, :1]], [MAPS[:, :1]], [1.0]),
    "key_grid is None": lambda: losses.sinkhorn_attention(*[TOKENS] * 4, distance="wasserstein"),
    "differ in number": lambda: losses.sinkhorn_attention(TOKENS[:, :3], *[TOKENS] * 3),
    "one band of each image": lambda: losses.nir(MAPS, MAPS),
    "boxes for 0 of 2": lambda: losses.FGD(4, 4)(MAPS, MAPS, [], (8, 8)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(UserError, match=message):
        MISTAKES[message]()
