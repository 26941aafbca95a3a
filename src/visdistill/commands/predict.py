"""Running a model on new images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from visdistill.commands.steps.building import ModelSpec, images_for, predictor_for
from visdistill.commands.steps.loading import (
    averaging,
    inference_settings,
    open_without_data,
    quickened,
    reusing_memory,
)
from visdistill.commands.steps.own_outputs import replacing_own
from visdistill.console import say
from visdistill.data.drawing import draw, to_picture
from visdistill.data.images import ImageItem
from visdistill.errors import UserError
from visdistill.files import atomic
from visdistill.models.card import ModelCard
from visdistill.tasks import TASKS
from visdistill.tasks.reading import image_by_image
from visdistill.tasks.sizes import scaled
from visdistill.tasks.task import Piece, Predictor, Task
from visdistill.training.evaluation import predictions, spread

_OVERLAY_SIDES = (256, 1600)
_SHOWN_DEVIATIONS = (-2, 2)
_SCALE_CHECKS = 5
_OTHER_SCALE = 200


def predict(
    model: ModelSpec,
    input: str | Path,
    out: str | Path,
    *,
    overlays: bool = True,
    label_ids: bool = False,
    trust: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Predicts a file, or a folder and its subfolders, into `out`.

    With `label_ids`, masks hold the values of the training masks, not class indices. `options` are the fields
    of `Inference`.
    """
    settings, source, out = inference_settings(options), Path(input), Path(out)
    opened = open_without_data(model, settings, trust)
    task = TASKS[opened.card.task]
    items = images_for([opened], source)
    if not opened.card.eight_bit:
        for item in spread(items, _SCALE_CHECKS):
            _require_same_scale(item, task, opened.card)
    pictures = [_overlay_path(item, out) for item in items if overlays]
    predictor = predictor_for(quickened(opened), **averaging(settings, opened))
    pieces: Any = predictions(task, predictor, items, "Predicting")
    if overlays:
        pieces = image_by_image(partial(_with_overlay, task, predictor, out), pieces)
    # Closing waits for the threads, so that nothing is written after a failure has been recorded.
    with replacing_own(out, task.files(items, out) + pictures), reusing_memory(items), closing(pieces):
        task.write(pieces, predictor, out, label_ids)
    say(f"Wrote the predictions for {len(items):,} image{'s' * (len(items) > 1)} to {out}.")
    return out


def _require_same_scale(item: ImageItem, task: Task, card: ModelCard) -> None:
    """Reflectance is stored from 0 to 1 as often as from 0 to 10,000, and no header says which."""
    level = float(task.example(item, card).abs().mean(dim=(0, 2, 3)).max())
    usual = max(abs(mean) + std for mean, std in zip(card.mean, card.std, strict=True))
    if level and not 1 / _OTHER_SCALE < level / usual < _OTHER_SCALE:
        raise UserError(
            f"{item.path} has values around {level:.3g}, but the model learned from values around "
            f"{usual:.3g}. "
            "Scale the images as the training images were."
        )


def _overlay_path(item: ImageItem, out: Path) -> Path:
    # The whole name is kept, so that a.png and a.jpg do not share a picture.
    return out / "overlays" / (item.name if item.name.endswith(".jpg") else f"{item.name}.jpg")


def _with_overlay(
    task: Task, predictor: Predictor, out: Path, item: Any, pieces: Iterable[Piece]
) -> Iterator[Piece]:
    """Passes one image's pieces on, drawing each into a picture of the whole."""
    scale = min(max(max(item.size), _OVERLAY_SIDES[0]), _OVERLAY_SIDES[1]) / max(item.size)
    canvas = Image.new("RGB", scaled(item.size, scale)[::-1])
    # Each block's own range would show as seams, and so would each tile's in a mosaic.
    limits = np.add(predictor.card.mean, np.outer(_SHOWN_DEVIATIONS, predictor.card.std))
    for piece in pieces:
        top, left, height, width = (value * scale for value in piece.window)
        picture = to_picture(piece.sample.image, item.bands, piece.sample.valid, limits)
        drawn = draw(
            picture, task.drawable(piece.prediction), predictor.classes, math.ceil(max(height, width))
        )
        canvas.paste(drawn, (round(left), round(top)))
        yield piece
    with atomic(_overlay_path(item, out), durable=False) as path:
        canvas.save(path, quality=90)
