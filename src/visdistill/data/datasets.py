"""A torch `Dataset` of (image, target) pairs in place of files."""

import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from visdistill.data.checking.survey import Surveyed
from visdistill.data.draft import UNLABELLED, Draft, Entry, Label
from visdistill.data.finding.class_lists import ClassList
from visdistill.data.finding.naming import split_named
from visdistill.data.reading.header import blaming
from visdistill.data.reading.masks import Mask, MaskArray, array_codes, picture_codes
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.pictures import picture_pixels
from visdistill.data.reading.sources import ImageArray, ImageFiles
from visdistill.errors import UserError
from visdistill.structures import TaskName

_READING = threading.RLock()
"""A Dataset need not be safe in threads, and the random generators that it may use are global."""
_TARGETS = "A target is a class index, an H×W mask, or a dict of `boxes` and `labels`."


@dataclass(kw_only=True)
class DatasetEntry(Entry):
    dataset: Any
    index: int
    task: TaskName | None
    names: list[str]
    """The dataset's own `classes`."""
    is_random: bool

    def open(self) -> tuple[ImageArray, Label]:
        with blaming(self.name), _READING:
            with _seeded(self.index) if self.is_random else nullcontext():
                item = self.dataset[self.index]
            if not isinstance(item, tuple | list) and self.split == UNLABELLED:
                item = (item, None)
            if not isinstance(item, tuple | list) or (len(item) != 2 and self.split != UNLABELLED):
                raise UserError("Each item of a Dataset must be a pair of image and target.")
            label = None if self.split == UNLABELLED else _label(item[1], self.names)
            if label is not None and self.task not in (None, _task_of(label)):
                raise UserError(
                    f"Its target is one for {_task_of(label)}, but the task is {self.task}. {_TARGETS}"
                )
            # The check needs boxes and classes again. Masks are too large to keep.
            self.label = None if isinstance(label, Mask) else label
            return ImageArray(_pixels(item[0])), label


def read_datasets(source: Any, task: TaskName | None) -> Draft:
    """`source` is a dataset, or a mapping of split name to dataset."""
    entries = []
    for name, dataset in source.items() if isinstance(source, Mapping) else [("train", source)]:
        if not (split := split_named(str(name))):
            raise UserError(f"{name!r} is not a split. Use train, val, test or unlabelled.")
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__") or not len(dataset):
            raise UserError(
                f"The {type(dataset).__name__} given as data must have a length above 0 and be indexable."
            )
        names, is_random = _names(dataset), _draws_random_numbers(dataset)
        entries += [
            DatasetEntry(
                f"{name}/{index}",
                ImageFiles(()),
                split=split,
                dataset=dataset,
                index=index,
                task=None,
                names=names,
                is_random=is_random,
            )
            for index in range(len(dataset))
        ]
    if not (labelled := [entry for entry in entries if entry.split != UNLABELLED]):
        raise UserError("No labelled Dataset was given. Give one under `train`.")
    draft = Draft(task or _task_of(labelled[0].open()[1]), "torch Dataset", list(entries))
    for entry in entries:
        entry.task = draft.task
    if any(entry.is_random for entry in entries):
        draft.notes.append(
            "The Dataset's random transforms are drawn once for each image. Training adds its own."
        )
    for entry in (entry for entry in labelled if entry.index == 0):
        with draft.reading(entry.name):
            one, other = entry.open()[0].pixels, entry.open()[0].pixels
            if not np.array_equal(one, other, equal_nan=one.dtype.kind == "f"):
                raise UserError(
                    "It changes from one read to the next. "
                    "Remove the Dataset's random transforms: training adds its own."
                )
    return draft


def dataset_classes(draft: Draft, surveyed: Surveyed) -> ClassList | None:
    """Indices keep their meaning even where some never occur, since the user's own models go by them."""
    labelled = [(e, found) for e, found in surveyed if isinstance(e, DatasetEntry) and e.split != UNLABELLED]
    lists = [entry.names for entry, _ in labelled if entry.index == 0 and entry.names]
    names = lists[0] if lists else []
    if draft.task == "classification":
        if not names and labelled and all(str(entry.label).isdecimal() for entry, _ in labelled):
            names = [str(index) for index in range(max(int(str(entry.label)) for entry, _ in labelled) + 1)]
        keys = (
            names
            if all(entry.names for entry, _ in labelled)
            else [str(index) for index in range(len(names))]
        )
        return ClassList("the Dataset", names, keys) if names else None
    if any(own != names for own in lists):
        draft.error("Dataset", "The splits have different `classes`. Give them the same list.")
    if draft.task == "segmentation":
        values = {value for _, found in labelled for value in found.counts if not found.in_colour} - {255}
        if not names and max(values, default=0) > 1:
            names = [str(value) for value in range(max(values) + 1)]
        return ClassList("the Dataset", names) if names else None
    if not names:
        return None
    used = {
        box.name for entry, _ in labelled if isinstance(entry.label, Objects) for box in entry.label.boxes
    }
    # In torchvision, 0 is the background.
    first = 0 if "0" in used else 1
    names = names[1:] if first and "background" in names[0].lower() else names
    draft.notes.append(f"Box labels count from {first}: {first} is {names[0]!r}.")
    return ClassList("the Dataset", names, [str(first + index) for index in range(len(names))])


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Makes random transforms repeat themselves, since a cached teacher must see what the student sees."""
    with _READING:
        python, numpy, tensor = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(tensor)


def _draws_random_numbers(dataset: Any) -> bool:
    def next_numbers(read: bool) -> tuple[float, float, float]:
        with _seeded(0), suppress(Exception):
            if read:
                dataset[0]
            return random.random(), np.random.random(), torch.rand(()).item()
        # The check names an item that cannot be read.
        return next_numbers(False)

    return next_numbers(True) != next_numbers(False)


def _names(dataset: Any) -> list[str]:
    """Its `classes`, or those of the dataset that a `Subset` or `ConcatDataset` wraps."""
    if (classes := getattr(dataset, "classes", None)) is not None:
        return [str(getattr(name, "name", name)) for name in classes]
    inner = getattr(dataset, "dataset", None) or next(iter(getattr(dataset, "datasets", ())), None)
    return [] if inner is None else _names(inner)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _pixels(image: Any) -> np.ndarray:
    if isinstance(image, Image.Image):
        return picture_pixels(image)
    pixels = _array(image)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "uif":
        raise UserError("Its image must be a PIL image, or an array or tensor of 2 or 3 axes.")
    if pixels.ndim == 2:
        return pixels[None]
    first, last = pixels.shape[0], pixels.shape[2]
    bands_last = last < first if isinstance(image, torch.Tensor) else last <= first
    return (
        np.moveaxis(pixels, -1, 0)
        if bands_last and (last <= 4 or not isinstance(image, torch.Tensor))
        else pixels
    )


def _label(target: Any, names: list[str]) -> Label:
    if isinstance(target, Mapping):
        return _objects(target)
    if isinstance(target, Image.Image):
        return MaskArray(picture_codes(target))
    if isinstance(target, str):
        return target
    values = _array(target)
    if (
        values.dtype.kind in "uifb"
        and values.ndim < 2
        and values.size == 1
        and float(values.item()).is_integer()
    ):
        index = int(values.item())
        if index < 0 or (names and index >= len(names)):
            raise UserError(
                f"Its class index {index} is negative or beyond the Dataset's `classes`. Correct it."
            )
        return names[index] if names else str(index)
    if values.dtype.kind not in "uifb" or values.ndim not in (2, 3):
        raise UserError(f"Its target is not understood. {_TARGETS}")
    return MaskArray(array_codes(_pixels(values.astype(np.uint8) if values.dtype == bool else values)))


def _objects(target: Mapping[str, Any]) -> Objects:
    if "boxes" not in target or "labels" not in target:
        raise UserError(f"Its target is a dict without `boxes` and `labels`. {_TARGETS}")
    form = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")
    if form != "XYXY":
        raise UserError(f"Its boxes are {form}. Convert them to XYXY.")
    corners, labels = _array(target["boxes"]).reshape(-1, 4).tolist(), _array(target["labels"]).tolist()
    crowd, areas = (_array(target.get(key, [0] * len(labels))).tolist() for key in ("iscrowd", "area"))
    rows = zip(labels, corners, crowd, areas, strict=True)
    return Objects(
        [Box(str(int(label)), tuple(xyxy), bool(flag), area=area) for label, xyxy, flag, area in rows]
    )


def _task_of(label: Label) -> TaskName:
    return (
        "segmentation"
        if isinstance(label, Mask)
        else "detection"
        if isinstance(label, Objects)
        else "classification"
    )
