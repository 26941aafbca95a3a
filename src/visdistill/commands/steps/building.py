"""Making a command's models, and making them answer in the data's classes."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from visdistill.commands.steps.job import Job
from visdistill.console import warn
from visdistill.data.catalog import Catalog
from visdistill.data.checking.bands import Bands
from visdistill.data.images import ImageItem, find_images
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.errors import UserError, suggest
from visdistill.models.card import ModelCard
from visdistill.models.classes import match_classes
from visdistill.models.custom import is_own_code
from visdistill.models.factory import create_model
from visdistill.models.folder import CARD_FILE
from visdistill.models.model import Model
from visdistill.structures import Size
from visdistill.tasks import TASKS
from visdistill.tasks.task import Predictor
from visdistill.training.evaluation import spread
from visdistill.training.hardware import place

ModelSpec: TypeAlias = str | Path | nn.Module

_REMEMBERED_IMAGES = 16


def draft_card(
    data: Catalog,
    spec: ModelSpec,
    size: Size,
    bands: Sequence[str] | None = None,
    max_side: int | None = None,
) -> ModelCard:
    """What a new model must know of the data."""
    positions = [_band_position(band, data.bands) for band in bands or data.bands]
    as_given = data.prepared and is_own_code(spec)
    return ModelCard(
        architecture="",
        task=data.task,
        classes=data.classes,
        class_ids=data.class_ids,
        bands=[data.bands[i] for i in positions],
        stored_bands={
            name: own for name, own in zip(data.bands, data.stored_bands, strict=True) if name != own
        },
        nodata=None if data.nodata is None else str(data.nodata),
        eight_bit=data.eight_bit,
        mean=[0 if as_given else data.mean[i] for i in positions],
        std=[1 if as_given else data.std[i] for i in positions],
        input_size=size,
        max_side=max_side,
    )


def build(job: Job[Any], key: str, keep_head: bool = False) -> Model:
    """The job's `model`, `student` or `teacher` at its starting weights, which the seed decides."""
    settings, teacher = job.settings, key == "teacher"
    weights = getattr(settings, "weights" if key == "model" else f"{key}_weights")
    size = settings.size
    if keep_head and is_ready_made(job.spec(key), weights):
        size = max(job.task.ready_size[0], size[0]), max(job.task.ready_size[1], size[1])
    size, bands = (
        (settings.teacher_size or size, settings.teacher_bands) if teacher else (size, settings.bands)
    )
    card = draft_card(job.data, job.spec(key), size, bands, settings.max_side)
    torch.manual_seed(settings.seed)
    model = create_model(job.spec(key), card, weights=weights, keep_head=keep_head, trust=job.trust)
    if not keep_head:
        seen = [
            *model.card.seen,
            *(item.fingerprint for item in spread(job.data.splits["train"], _REMEMBERED_IMAGES)),
        ]
        model.card = model.card.model_copy(update={"subset": None, "seen": seen})
    feed(model, job.data.bands, job.data.eight_bit, job.name)
    return place(model, job.device, settings.precision)


def feed(model: Model | OnnxModel, bands: list[str], eight_bit: bool, source: object) -> None:
    """Tells a model what images it will get, and refuses those that it would misread."""
    if eight_bit != model.card.eight_bit:
        depths = {True: "8-bit", False: "16-bit or float"}
        raise UserError(
            f"{source} has {depths[eight_bit]} pixels, but the model learned from "
            f"{depths[not eight_bit]} ones. "
            "Convert the images as the training images were, or train a model on this depth."
        )
    try:
        model.read_from(bands)
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


def images_for(models: Collection[Model | OnnxModel], path: Path) -> list[ImageItem]:
    """The images at `path`, read as the models' training images were. The models are told their bands."""
    cards = [model.card for model in models]
    stored = {band: card.stored_bands.get(band, band) for card in cards for band in card.bands}
    for model in models:
        model.read_from(list(stored))
    bands, nodata = Bands(list(stored), list(stored.values()), cards[0].eight_bit), cards[0].nodata
    return find_images(path, bands, None if nodata is None else float(nodata))


def is_model_folder(spec: ModelSpec) -> bool:
    return isinstance(spec, Model) or (isinstance(spec, str | Path) and (Path(spec) / CARD_FILE).is_file())


def is_ready_made(spec: ModelSpec, weights: str | None) -> bool:
    """Whether a model comes from a hub, and so learned at the image size that is usual for its task."""
    return (
        weights is None and isinstance(spec, str) and not spec.startswith("py:") and not is_model_folder(spec)
    )


def answer_for(model: Model | OnnxModel, classes: list[str], renames: dict[str, list[str]]) -> None:
    """Narrows a model that knows many classes to those of its classes that stand for `classes`."""
    own = model.card.classes
    if renames or classes not in (own, list(model.card.subset or ())):
        sets = match_classes(classes, own, renames)
        subset = {name: members for name, members in zip(classes, sets, strict=True) if members}
        model.card = model.card.model_copy(update={"subset": subset})


def predictor_for(model: Model | OnnxModel, data: Catalog | None = None, **averaging: Any) -> Predictor:
    """With `data`, its classes are that data's, followed by any that only the model knows."""
    card, task = model.card, TASKS[model.card.task]
    known = card.subset if card.subset is not None else {name: [i] for i, name in enumerate(card.classes)}
    names, sets = list(known), list(known.values())
    ids = [card.class_ids[members[0]] for members in sets]
    if data is not None:
        matches = match_classes(data.classes, names, None)
        _require_shared(data.classes, names, matches)
        matched = {index for match in matches for index in match}
        others = [index for index in range(len(names)) if index not in matched]
        sets = [
            [member for index in match for member in sets[index]]
            for match in (*matches, *zip(others, strict=True))
        ]
        names, ids = data.classes + [names[i] for i in others], data.class_ids + [ids[i] for i in others]
    as_is = sets == [[index] for index in range(len(card.classes))]

    def run(images: torch.Tensor) -> Any:
        output = model(images)
        return output if as_is else task.regroup(output, sets)

    return Predictor(run, card, names, ids, **averaging)


def _require_shared(classes: list[str], known: list[str], matches: list[list[int]]) -> None:
    unknown = [name for name, match in zip(classes, matches, strict=True) if not match]
    remedy = f"Pair them with --class-map {unknown[0] if unknown else ''}=THE_MODELS_NAME."
    if len(unknown) == len(classes):
        raise UserError(f"The model knows none of the data's classes. {remedy} {suggest(classes[0], known)}")
    if unknown:
        warn(f"The model does not know {', '.join(unknown)}, and scores 0 there. {remedy}")


def _band_position(band: str, bands: list[str]) -> int:
    if band.lower() in bands:
        return bands.index(band.lower())
    if band.isdecimal() and 1 <= int(band) <= len(bands):
        return int(band) - 1
    raise UserError(
        f"The images have no band {band!r}. Give names from {', '.join(bands)}, or numbers from 1."
    )
