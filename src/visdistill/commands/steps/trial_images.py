"""The images that int8 is calibrated on and judged on. None of them gives the reported score."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from visdistill.data.catalog import Catalog, Item, Sample
from visdistill.data.windows import WindowItem, tiles
from visdistill.deploy.int8.calibration import View
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.errors import UserError
from visdistill.models.card import ModelCard
from visdistill.structures import IGNORE, Window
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
        calibration = _first(watched, card, _CALIBRATION_PIXELS, _has_real_pixels)
        search = _first(searched, card, _SEARCH_PIXELS, _can_be_scored)
        if not search:  # The few labels of a sparsely labelled scene may all lie in the other half.
            split, search = "train", _first(train, card, _SEARCH_PIXELS, _can_be_scored)
        if not (calibration and search):
            raise UserError("int8 needs labelled training images with real pixels, and --data has none.")
        return cls(calibration, search, split)

    def unsearched(self, items: list[Item]) -> list[Item]:
        """Those that share no pixel with the search's images, however either were cut."""
        searched: dict[str, list[Window]] = {}
        for image, window in map(_place, self.search):
            searched.setdefault(image, []).append(window)
        return [
            item
            for item, (image, window) in zip(items, map(_place, items), strict=True)
            if not any(_overlap(window, other) for other in searched.get(image, ()))
        ]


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


def _first(items: list[Item], card: ModelCard, pixels: int, usable: Callable[[Sample], bool]) -> list[Item]:
    """As many usable ones as hold about so many pixels."""
    chosen: list[Item] = []
    for item in items:
        if usable(item.read()):
            chosen.append(item)
            pixels -= math.prod(TASKS[card.task].inference_size(item.size, card))
        if len(chosen) >= _IMAGES[pixels > 0]:
            break
    return chosen


def _has_real_pixels(sample: Sample) -> bool:
    return sample.valid is None or bool(sample.valid.any())


def _can_be_scored(sample: Sample) -> bool:
    all_ignored = isinstance(sample.target, Tensor) and bool((sample.target == IGNORE).all())
    return _has_real_pixels(sample) and not all_ignored


def _place(item: Item) -> tuple[str, Window]:
    """The fingerprint of the whole image, and where the item lies in it."""
    if not isinstance(item, WindowItem):
        return item.fingerprint, Window(0, 0, *item.size)
    image, outer = _place(item.scene)
    return image, Window(outer.top + item.window.top, outer.left + item.window.left, *item.size)


def _overlap(one: Window, other: Window) -> bool:
    return (
        -one.height < one.top - other.top < other.height and -one.width < one.left - other.left < other.width
    )
