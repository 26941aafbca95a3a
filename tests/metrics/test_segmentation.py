import pytest
import torch
from torchmetrics.functional.classification import multiclass_jaccard_index, multiclass_recall

from visdistill.errors import UserError
from visdistill.metrics.segmentation import SegmentationScorer
from visdistill.structures import IGNORE


@pytest.mark.parametrize(("count", "used"), [(2, 2), (11, 9), (300, 300)])
def test_it_agrees_with_torchmetrics(count, used):
    generator = torch.Generator().manual_seed(count)
    target = torch.randint(IGNORE, used, (3, 40, 50), generator=generator)
    guesses = torch.randint(used, target.shape, generator=generator)
    prediction = torch.where(
        torch.rand(target.shape, generator=generator) < 0.6, target.clamp(min=0), guesses
    )
    scorer = SegmentationScorer([str(i) for i in range(count)])
    for predicted, mask in zip(prediction, target, strict=True):
        scorer.update(predicted.short(), mask.short())
    scores = scorer.result()

    def reference(metric, average):
        return (100 * metric(prediction, target, count, average=average, ignore_index=IGNORE)).tolist()

    assert scores.score == pytest.approx(reference(multiclass_jaccard_index, "macro"), abs=1e-3)
    assert scores.details["pixel_accuracy"] == pytest.approx(reference(multiclass_recall, "micro"), abs=1e-3)
    for ours, metric in (
        (scores.per_class, multiclass_jaccard_index),
        (scores.details["recall"], multiclass_recall),
    ):
        assert list(ours.values())[:used] == pytest.approx(reference(metric, "none")[:used], abs=1e-3)


def test_an_absent_class_counts_only_if_it_is_predicted():
    scorer = SegmentationScorer(["road", "predicted", "unseen"])
    scorer.update(torch.tensor([[0, 1, 2]]), torch.tensor([[0, 0, IGNORE]]))
    scores = scorer.result()
    assert scores.per_class == {"road": 50, "predicted": 0, "unseen": None}
    assert scores.score == 25
    assert scores.details["absent"] == ["predicted", "unseen"]


def test_a_split_with_no_labelled_pixel_has_no_score():
    scorer = SegmentationScorer(["a", "b"])
    scorer.update(torch.zeros(2, 2, dtype=torch.uint8), torch.full((2, 2), IGNORE))
    with pytest.raises(UserError, match="Every pixel"):
        scorer.result()


@pytest.mark.parametrize(("prediction", "target"), [([2], [0]), ([-1], [1]), ([0], [255]), ([0], [0, 0])])
def test_indices_that_would_land_in_another_cell_are_refused(prediction, target):
    with pytest.raises(ValueError, match=r"indices|its mask"):
        SegmentationScorer(["a", "b"]).update(torch.tensor(prediction), torch.tensor(target))
