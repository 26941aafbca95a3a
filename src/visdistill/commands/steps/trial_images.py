"""The images that int8 is calibrated on and judged on. None of them gives the reported score."""

import math
import random
from dataclasses import dataclass

from visdistill.data.catalog import Catalog, Item
from visdistill.data.windows import tiles
from visdistill.deploy.int8.calibration import View
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.errors import UserError
from visdistill.models.card import ModelCard
from visdistill.tasks import TASKS
from visdistill.tasks.sizes import within
from visdistill.training.evaluation import scored_split

_CALIBRATION_PIXELS, _SEARCH_PIXELS = 2**22, 2**23
_IMAGES = (12, 256)
_LARGEST_SIDE = 640


@dataclass(frozen=True)
class TrialImages:
    calibration: list[Item]
    search: list[Item]
    search_split: str

    @classmethod
    def of(cls, data: Catalog, card: ModelCard) -> "TrialImages":
        """The search takes `val` where a test split is scored, and otherwise training images of its own."""
        train = _shuffled(data.splits["train"], card)
        if scored_split(data) == "test" and (val := _shuffled(data.splits["val"], card)):
            split, searched, watched = "val", val, train or val
        else:
            split, searched, watched = "train", train[::2], train[1::2] or train
        chosen = cls(
            _first(watched, card, _CALIBRATION_PIXELS), _first(searched, card, _SEARCH_PIXELS), split
        )
        if not (chosen.calibration and chosen.search):
            raise UserError("int8 is calibrated on training images, and --data has none with real pixels.")
        return chosen


def views(items: list[Item], model: OnnxModel) -> list[View]:
    task = TASKS[model.card.task]
    return [View(model.fitted(task.example(item, model.card)), item.read().valid) for item in items]


def _shuffled(items: list[Item], card: ModelCard) -> list[Item]:
    """Large images that a segmenter would not shrink are cut up, so that a few pixels cover many places."""
    if TASKS[card.task].dense:
        items = [
            part
            for item in items
            for part in (
                tiles(item, _LARGEST_SIDE) if within(item.size, card.max_side) == item.size else [item]
            )
        ]
    return random.Random(0).sample(items, len(items))


def _first(items: list[Item], card: ModelCard, pixels: int) -> list[Item]:
    """As many as hold about so many pixels, but for those that are all nodata."""
    chosen: list[Item] = []
    for item in items:
        if (valid := item.read().valid) is None or valid.any():
            chosen.append(item)
            pixels -= math.prod(
                within(item.size, card.max_side) if TASKS[card.task].dense else card.input_size
            )
        if len(chosen) >= _IMAGES[pixels > 0]:
            break
    return chosen
