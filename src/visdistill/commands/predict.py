"""Running a model on new images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from visdistill.commands.steps.building import ModelSpec, images_for, predictor_for
from visdistill.commands.steps.loading import averaging, inference_settings, open_without_data
from visdistill.console import say
from visdistill.data.drawing import draw, to_picture
from visdistill.data.images import ImageItem
from visdistill.errors import UserError
from visdistill.files import atomic
from visdistill.tasks import TASKS
from visdistill.tasks.mask_files import mask_path
from visdistill.tasks.sizes import scaled
from visdistill.tasks.task import Piece, Task
from visdistill.training.evaluation import predictions

_OVERLAY_SIDES = (256, 1600)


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
    folder = source if source.is_dir() else source.parent
    if out.resolve() == folder.resolve() and (task.dense or source.is_dir()):
        raise UserError(
            f"--out {out} is the input's own folder, where predictions could replace images. Choose another."
        )
    # An earlier call's output may lie inside the input folder.
    items = [
        item
        for item in images_for([opened], source)
        if source.is_file() or not _inside(item.path, out, folder)
    ]
    if not items:
        raise UserError(f"{source} holds no images.")
    _require_separate_outputs(items, out, task)
    predictor = predictor_for(opened, **averaging(settings, opened))
    pieces = predictions(task, predictor, items, "Predicting")
    found = _with_overlays(pieces, task, predictor.classes, out / "overlays") if overlays else pieces
    task.write(found, predictor, out, label_ids)
    say(f"Wrote the predictions for {len(items):,} images to {out}.")
    return out


def _inside(path: Path, out: Path, folder: Path) -> bool:
    return out.resolve().is_relative_to(folder.resolve()) and path.resolve().is_relative_to(out.resolve())


def _require_separate_outputs(items: list[ImageItem], out: Path, task: Task) -> None:
    if not task.dense:
        return
    owners = {item.path.resolve(): item.path for item in items}
    for item in items:
        target = mask_path(item, out).resolve()
        if target in owners:
            raise UserError(
                f"The mask of {item.path} would replace {owners[target]} or its mask, {target}. Rename "
                f"one, or choose another --out."
            )
        owners[target] = item.path


def _with_overlays(pieces: Iterable[Piece], task: Task, classes: list[str], folder: Path) -> Iterator[Piece]:
    """Passes the pieces on, drawing each into a picture of its whole image."""
    item: Any
    for item, parts in groupby(pieces, lambda piece: piece.item):
        scale = min(max(max(item.size), _OVERLAY_SIDES[0]), _OVERLAY_SIDES[1]) / max(item.size)
        canvas = Image.new("RGB", scaled(item.size, scale)[::-1])
        for piece in parts:
            top, left, height, width = (value * scale for value in piece.window)
            picture = to_picture(piece.sample.image, item.bands, piece.sample.valid)
            drawn = draw(picture, task.drawable(piece.prediction), classes, math.ceil(max(height, width)))
            canvas.paste(drawn, (round(left), round(top)))
            yield piece
        # The whole name is kept, so that a.png and a.jpg do not share a picture.
        with atomic(folder / (item.name if item.name.endswith(".jpg") else f"{item.name}.jpg")) as path:
            canvas.save(path, quality=90)
