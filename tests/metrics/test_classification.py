import json

import pytest
import torch
from torchmetrics.functional import classification as reference

from visdistill.errors import UserError
from visdistill.metrics.classification import ClassificationScorer, agreement


def score(probabilities, targets):
    scorer = ClassificationScorer([str(i) for i in range(probabilities.shape[1])])
    for row, target in zip(probabilities, targets, strict=True):
        scorer.update(row, target)
    return scorer.result()


def test_it_agrees_with_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(12, (300,), generator=generator)
    probabilities = (2 * torch.randn(300, 12, generator=generator) + 3 * torch.eye(12)[targets]).softmax(1)
    scores, inputs = score(probabilities, targets.tolist()), (probabilities, targets, 12)
    for ours, theirs in [
        (scores.score, reference.multiclass_accuracy(*inputs, average="micro")),
        (scores.details["top5"], reference.multiclass_accuracy(*inputs, average="micro", top_k=5)),
        (list(scores.per_class.values()), reference.multiclass_accuracy(*inputs, average="none")),
        (scores.details["calibration"]["ece"], reference.multiclass_calibration_error(*inputs, n_bins=15)),
    ]:
        assert ours == pytest.approx((100 * theirs).tolist(), abs=1e-3)
    matrix = reference.multiclass_confusion_matrix(*inputs)
    assert scores.details["confusion"] == [[i, j, int(matrix[i, j])] for i, j in matrix.nonzero().tolist()]


def test_the_worst_mistakes_are_the_surest_wrong_answers():
    scores = score(torch.tensor([[0.6, 0.4, 0], [1, 0, 0], [0.1, 0.9, 0]]), [1, 0, 0])
    assert scores.details["worst"] == [2, 0]
    assert scores.details["predictions"] == [0, 0, 1]
    assert scores.per_class == {"0": 50, "1": 0, "2": None}
    assert scores.details["absent"] == ["2"]


@pytest.mark.parametrize("value", [0.1, float("nan")])
def test_a_model_that_says_nothing_scores_chance(value):
    scores = score(torch.full((10, 10), value), range(10))
    assert (scores.score, scores.details["top5"]) == (10, 50)
    assert "NaN" not in json.dumps(scores.details)


def test_an_empty_split_has_no_score():
    with pytest.raises(UserError, match="no labelled image"):
        ClassificationScorer(["a"]).result()


def test_agreement_is_the_share_of_equal_answers():
    assert agreement([0, 1, 2, 2], [0, 1, 2, 0]) == 75
