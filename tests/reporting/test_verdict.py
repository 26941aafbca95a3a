import pytest

from tests.reporting.runs import make_results
from visdistill.reporting.verdict import outcome, verdict


@pytest.mark.parametrize(
    ("teacher", "student", "expected", "opening", "phrase"),
    [
        (80, 65, "helped", "Distillation helped", "a gain of 5.0 points that closes 25% of the gap"),
        (64, 65, "helped", "Distillation helped", "past the teacher (64.0)"),
        (60, 65, "helped", "Distillation helped", "teacher (60.0) is no better than the baseline"),
        (60.5, 65, "helped", "Distillation helped", "hardly better"),
        (80, 60.9, "unclear", "Distillation made no clear difference", "too small to call"),
        (80, 60, "unclear", "Distillation made no clear difference", "too small to call"),
        (80, 59.5, "unclear", "The baseline came out just ahead", "too small to call"),
        (80, 57, "hurt", "The baseline won", "a loss of 3.0 points"),
        (50, 57, "hurt", "The baseline won", "teacher (50.0) is no better"),
    ],
)
def test_the_sentence_follows_the_scores(teacher, student, expected, opening, phrase):
    results = make_results({"teacher": teacher, "baseline": 60, "student": student})
    sentence = verdict(results)
    assert outcome(results) == expected
    assert sentence.startswith(opening) and phrase in sentence
    assert ("gap" in sentence) == ("gap" in phrase)
    assert ". " not in sentence and "synthetic" not in sentence


def test_the_gain_is_the_difference_of_the_scores_as_shown():
    sentence = verdict(make_results({"baseline": 60.04, "student": 62.06}))
    assert "62.1 mIoU against the baseline's 60.0, a gain of 2.1 points." in sentence


def test_it_names_synthetic_data_and_the_students_advantages():
    sentence = verdict(make_results(synthetic=True, student_only=["400 unlabelled images", "a head"]))
    assert "on synthetic data" in sentence
    assert sentence.endswith("only the student got 400 unlabelled images and a head.")


def test_nothing_is_claimed_without_a_baseline():
    results = make_results({"teacher": 80, "student": 70})
    assert "no baseline" in verdict(results)
    assert outcome(results) == "unclear"
