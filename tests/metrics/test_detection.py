import json

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from visdistill.metrics.detection import DetectionScorer
from visdistill.structures import Boxes

LEFT, RIGHT = [0, 0, 50, 50], [100, 0, 150, 50]


def boxes(xyxy, **fields):
    fields = {"labels": [0] * len(xyxy)} | fields
    tensors = {name: torch.tensor(values) for name, values in fields.items()}
    return Boxes(torch.tensor(xyxy, dtype=torch.float32).view(-1, 4), **tensors)


def score(*pairs, classes=("a", "b")):
    scorer = DetectionScorer(list(classes))
    for prediction, target in pairs:
        scorer.update(prediction, target)
    return scorer.result()


def random_pair(count):
    corner, side = torch.rand(count, 2) * 200, 8 + torch.rand(count, 1) * 150 + torch.rand(count, 2) * 20
    xyxy, labels = torch.cat([corner, corner + side], 1), torch.randint(3, (count,))
    target = Boxes(xyxy, labels, crowd=torch.rand(count) < 0.15, areas=0.7 * side.prod(1))
    found = xyxy.repeat(3, 1) + (torch.rand(3 * count, 4) - 0.5) * 0.3 * side.repeat(3, 2)
    guesses = torch.where(torch.rand(3 * count) < 0.8, labels.repeat(3), torch.randint(3, (3 * count,)))
    return Boxes(found, guesses, torch.rand(3 * count)), target


def reference(pairs):
    def xywh(box):
        return [box[0], box[1], box[2] - box[0], box[3] - box[1]]

    annotations, results = [], []
    for image, (found, target) in enumerate(pairs):
        for box, label, crowd, area in zip(
            *(column.tolist() for column in (target.xyxy, target.labels, target.crowd, target.areas)),
            strict=True,
        ):
            record = {"image_id": image, "category_id": label, "bbox": xywh(box), "area": area}
            annotations.append(record | {"id": len(annotations) + 1, "iscrowd": int(crowd)})
        for box, label, value in zip(
            found.xyxy.tolist(), found.labels.tolist(), found.scores.tolist(), strict=True
        ):
            results.append({"image_id": image, "category_id": label, "bbox": xywh(box), "score": value})
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(pairs))],
        "categories": [{"id": index} for index in range(3)],
        "annotations": annotations,
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def test_agrees_with_pycocotools_and_prints_nothing(capfd):
    torch.manual_seed(0)
    pairs = [random_pair(count % 7) for count in range(30)]
    scores = score(*pairs, classes="abc")
    assert capfd.readouterr().out == ""
    expected = reference(pairs)
    names = "map50", "map75", "map_small", "map_medium", "map_large"
    assert [scores.score, *map(scores.details.get, names)] == pytest.approx(100 * expected.stats[:6])
    precision = expected.eval["precision"][:, :, 1, 0, -1]
    assert scores.per_class["b"] == pytest.approx(100 * precision.mean())
    assert scores.details["precision_recall"]["b"] == pytest.approx(precision[0], abs=1e-4)


def test_absent_classes_and_sizes_are_none():
    scores = score((boxes([LEFT], scores=[0.9]), boxes([LEFT])))
    assert scores.per_class == {"a": pytest.approx(100), "b": None}
    assert (scores.details["map_small"], scores.details["map_large"]) == (None, None)
    assert scores.score == scores.details["map_medium"] == pytest.approx(100)


@pytest.mark.parametrize(
    "pairs",
    [
        [],
        [(boxes([], scores=[]), boxes([LEFT]))],
        [(boxes([LEFT], scores=[0.9]), boxes([]))],
        [(boxes([LEFT], scores=[0.0]), boxes([LEFT]))],
    ],
    ids=["no images", "no predictions", "no objects", "only padding"],
)
def test_nothing_to_match_scores_zero(pairs):
    scores = score(*pairs)
    assert scores.score == 0
    json.dumps(scores.details, allow_nan=False)


@pytest.mark.parametrize(
    ("flag", "others", "expected"),
    [
        ("difficult", [], 100),
        ("difficult", [RIGHT, RIGHT], 100),
        ("difficult", [[100, 0, 110, 10]], 50),
        ("crowd", [[100, 0, 110, 10], [120, 0, 130, 10]], 100),
    ],
    ids=["not missed", "found twice", "a part is a false alarm", "a crowd absorbs its parts"],
)
def test_crowd_and_difficult_objects(flag, others, expected):
    found = boxes([*others, LEFT], scores=[0.9] * len(others) + [0.5])
    assert score((found, boxes([LEFT, RIGHT], **{flag: [False, True]}))).score == pytest.approx(expected)
