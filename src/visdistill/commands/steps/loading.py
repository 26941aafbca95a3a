"""Opening a trained MODEL for scoring, predicting or exporting."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from visdistill.commands.steps.building import ModelSpec, answer_for, draft_card, feed, is_ready_made
from visdistill.commands.steps.opening import Data, data_name, open_usable
from visdistill.config.reading import validate
from visdistill.config.settings import Inference, Opening
from visdistill.data.catalog import Catalog, Item
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.errors import UserError
from visdistill.models.bands import IMAGENET_MEAN, IMAGENET_STD, RGB
from visdistill.models.card import ModelCard
from visdistill.models.factory import create_model
from visdistill.models.folder import load_model
from visdistill.models.folding import fold_batch_norm
from visdistill.models.model import Model
from visdistill.models.outputs import run_to_logits
from visdistill.structures import TaskName
from visdistill.tasks import TASKS
from visdistill.tasks.per_pixel import LARGEST_WHOLE_IMAGE
from visdistill.training.hardware import choose_device, hardware_of, place
from visdistill.training.memory import keeping_freed_memory


def inference_settings(options: dict[str, Any]) -> Inference:
    return validate(Inference, {key: value for key, value in options.items() if value is not None}, "Options")


def open_with_data(
    spec: ModelSpec, data: Data, settings: Opening, trust: Sequence[str]
) -> tuple[Model | OnnxModel, Catalog]:
    model = _stored(spec, settings, trust)
    catalog = open_usable(data, model.card.task if model else settings.task)
    if model is None:
        task = TASKS[catalog.task]
        usual = task.defaults(catalog, hardware_of(choose_device(settings.device)))["size"]
        size = settings.size or (task.ready_size if is_ready_made(spec, settings.weights) else usual)
        model = _trained(create_named(spec, draft_card(catalog, spec, size), settings, trust), spec)
        answer_for(model, catalog.classes, settings.class_map)
    elif settings.class_map:
        answer_for(model, catalog.classes, settings.class_map)
    feed(model, catalog.bands, catalog.eight_bit, data_name(data))
    return model, catalog


def open_without_data(
    spec: ModelSpec, settings: Opening, trust: Sequence[str], trained: bool = True
) -> Model | OnnxModel:
    """A model that does not describe itself is taken to be for RGB, and for the first task it can do."""
    model = _stored(spec, settings, trust)
    failures: dict[str, None] = {}
    for task in [settings.task] if settings.task else list(TASKS):
        try:
            model = model or create_named(spec, _rgb_card(task, spec, settings), settings, trust)
        except UserError as error:
            failures[str(error)] = None
    if model is None:
        raise UserError("\n".join(failures))
    if settings.class_map:
        answer_for(model, list(settings.class_map), settings.class_map)
    return _trained(model, spec) if trained and isinstance(model, Model) else model


def create_named(spec: ModelSpec, card: ModelCard, settings: Opening, trust: Sequence[str]) -> Model:
    model = create_model(spec, card, weights=settings.weights, keep_head=True, trust=trust)
    return place(model, choose_device(settings.device)).eval()


def quickened(model: Model | OnnxModel) -> Model | OnnxModel:
    """The same function, for a model that will only answer from now on."""
    return fold_batch_norm(model) if isinstance(model, Model) else model


def reusing_memory(items: Sequence[Item]) -> AbstractContextManager[None]:
    """Not for scenes, whose blocks of many sizes would leave gaps that raise the peak."""
    largest = max(math.prod(item.size) for item in items)
    return keeping_freed_memory() if largest <= LARGEST_WHOLE_IMAGE else nullcontext()


def averaging(settings: Inference, model: Model | OnnxModel) -> dict[str, Any]:
    """The predictor's options."""
    task = TASKS[model.card.task]
    chosen = settings.model_dump(include={"flip", "scales", "window"}, exclude_defaults=True)
    if unsuited := [f"--{name}" for name in chosen if name not in task.averages]:
        raise UserError(f"{' and '.join(unsuited)} cannot be used for {task.name}.")
    return chosen


def _stored(spec: ModelSpec, settings: Opening, trust: Sequence[str]) -> Model | OnnxModel | None:
    """A model that describes itself; `None` for a name or a bare module."""
    model: Model | OnnxModel
    if isinstance(spec, Model):
        model = copy.deepcopy(spec)
        vars(model).pop("forward", None)  # The resizing that `load` adds; the commands do their own.
    elif isinstance(spec, nn.Module):
        return None
    elif Path(spec).suffix.lower() == ".onnx":
        model = OnnxModel(Path(spec))
    elif Path(spec).is_dir() or isinstance(spec, Path):
        model = load_model(spec, trust)
    else:
        return None
    if settings.weights or settings.size or settings.task not in (None, model.card.task):
        raise UserError(
            "A saved model has its own weights, size and task. Leave out --weights, --size and --task."
        )
    return place(model, choose_device(settings.device)).eval() if isinstance(model, Model) else model


def _trained(model: Model, spec: ModelSpec) -> Model:
    if not model.trained:
        raise UserError(
            f"{spec} has no head that was trained for these classes. Give a model folder or an .onnx file, "
            "or its checkpoint with --weights and the --data that it learned."
        )
    return model


def _rgb_card(task: TaskName, spec: ModelSpec, settings: Opening) -> ModelCard:
    size = settings.size or TASKS[task].ready_size
    classes = list(
        range(_count_outputs(spec, size) if isinstance(spec, nn.Module) and task != "detection" else 2)
    )
    return ModelCard(
        architecture="",
        task=task,
        classes=[str(index) for index in classes],
        class_ids=classes,
        bands=RGB,
        mean=[255 * value for value in IMAGENET_MEAN],
        std=[255 * value for value in IMAGENET_STD],
        input_size=size,
    )


@torch.no_grad()
def _count_outputs(module: nn.Module, size: tuple[int, int]) -> int:
    return run_to_logits(copy.deepcopy(module).cpu().eval(), torch.zeros(1, 3, *size))["logits"].shape[1]
