import torch

from tests.distillation.nets import Net, batch, hooks, pair, same, snapshot
from visdistill.distillation import (
    L2SSIM,
    MGD,
    Custom,
    Distiller,
    Hint,
    Holistic,
    PixelKD,
    SinkhornAttention,
    health,
)

IMAGES, LABELS = batch()


def test_a_healthy_run_has_no_findings_and_is_left_as_it_was():
    student, teacher = pair()
    distiller = Distiller(student, teacher, [PixelKD(), MGD(), Holistic(width=4)], IMAGES)
    mgd, critic = distiller.terms[1], distiller.terms[2].opponent.critic

    def state():
        return (
            snapshot(distiller)
            | snapshot(critic)
            | {"global": torch.get_rng_state(), "own": mgd.generator.get_state()}
        )

    before = state()
    with torch.no_grad():
        assert health.check(distiller, IMAGES, LABELS, valid=LABELS != 255) == []
    distiller.advance()
    assert same(before, state()) and mgd.training and hooks(student, teacher) == 0
    assert all(weight.grad is None for weight in distiller.parameters())


def test_faulty_terms_are_named():
    student, teacher = pair()
    student.encoder[0].requires_grad_(False)
    terms = [PixelKD(), Hint("shallow"), Custom(lambda s, t: (s - t).log().mean(), name="log_gap")]
    frozen, not_finite = health.check(Distiller(student, teacher, terms, IMAGES), IMAGES, LABELS)
    assert "'hint' gives the student no gradient" in frozen and "'log_gap' is nan" in not_finite


def test_a_changed_teacher_is_found():
    student, teacher = pair()
    distiller = Distiller(student, teacher, [PixelKD()], IMAGES)
    teacher.train()(IMAGES)
    (finding,) = health.check(distiller, IMAGES, LABELS)
    assert "teacher has changed" in finding and "encoder.0.1.running_mean" in finding


def test_a_tap_that_falls_silent_is_found():
    class Moody(Net):
        def forward(self, images):
            return super().forward(images if self.training else self.unused(images))

    distiller = Distiller(Moody(4), Net(6), [Hint("unused", "last")], IMAGES)
    (finding,) = health.check(distiller, IMAGES, LABELS)
    assert "'unused' ran on the example but not on this batch" in finding


def test_thresholds_count_from_their_epochs():
    distiller = Distiller(*pair(), [L2SSIM(), SinkhornAttention()], IMAGES)
    terms = {"l2_ssim": 0.01, "sinkhorn_attention": 0.002 * 24}
    assert health.check_thresholds(distiller, "cityscapes", terms, epoch=9, miou=50) == []
    assert health.check_thresholds(distiller, "isprs", terms, epoch=20, miou=83) == []
    findings = health.check_thresholds(distiller, "cityscapes", terms, epoch=20, miou=70)
    assert [finding.split()[0] for finding in findings] == ["miou", "l2_ssim"]
    (alarm,) = health.check_thresholds(distiller, "cityscapes", terms, epoch=10, miou=70)
    assert "alarm level of 72" in alarm
