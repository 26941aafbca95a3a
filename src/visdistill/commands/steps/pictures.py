"""Pictures of what a run's models see and answer."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from PIL import Image

from visdistill.commands.steps.evidence import Evidence
from visdistill.data.catalog import Item
from visdistill.data.drawing import draw, heat_map, to_picture
from visdistill.distillation.layers.attention import last_stage_attention
from visdistill.errors import UserError
from visdistill.files import atomic
from visdistill.models.model import Model
from visdistill.reporting.records import Gallery, GalleryRow
from visdistill.tasks.task import Predictor, Task
from visdistill.training.evaluation import predictions, spread

ROLES = ("baseline", "student", "teacher")
_SIDE = 360
_EXAMPLES, _MISTAKES, _ATTENTION_MAPS = 4, 6, 2


def compare(
    task: Task, predictors: Mapping[str, Predictor], item: Item, bands: list[str], side: int
) -> dict[str, Image.Image]:
    """The input, its labels if it has any, and each model's answer. Of a large scene, the first block."""
    panels: dict[str, Image.Image] = {}
    for role, predictor in predictors.items():
        _, _, sample, prediction = next(predictions(task, predictor, [item], "Drawing"))
        if not panels:
            picture = to_picture(sample.image, bands, sample.valid)
            panels["Input"] = draw(picture, None, [], side)
            if sample.target is not None:
                panels["Labels"] = draw(picture, sample.target, predictor.classes, side)
        panels[role.capitalize()] = draw(picture, task.drawable(prediction), predictor.classes, side)
    return panels


def galleries(evidence: Evidence, out: Path) -> list[Gallery]:
    """Saves the pictures under the run folder `out`."""
    task, bands, items = evidence.task, evidence.data.bands, evidence.items
    predictors = {role: evidence.predictors[role] for role in ROLES}
    worst = [items[index] for index in evidence.scores["student"].details.get("worst", [])[:_MISTAKES]]
    chosen = {"Example predictions": spread(items, _EXAMPLES), "The student's most confident mistakes": worst}
    sheets = {
        title: [(item.name, compare(task, predictors, item, bands, _SIDE)) for item in shown]
        for title, shown in chosen.items()
    }
    attention = "Where the last stage attends"
    sheets[attention] = [
        (item.name, dict(_attention(evidence, item))) for item in spread(items, _ATTENTION_MAPS)
    ]
    return [
        Gallery(
            title=title,
            legend=task.dense and title != attention,
            rows=[
                GalleryRow(caption=name, panels=_save(panels, out, f"{sheet}-{row}"))
                for row, (name, panels) in enumerate(rows)
            ],
        )
        for sheet, (title, rows) in enumerate(sheets.items())
        if rows
    ]


def _attention(evidence: Evidence, item: Item) -> Iterator[tuple[str, Image.Image]]:
    data = evidence.data
    image = evidence.task.example(item, evidence.models["student"].card)
    picture = draw(
        to_picture(image[0].to(torch.uint8) if data.eight_bit else image[0], data.bands),
        None,
        [],
        _SIDE,
    )
    yield "Input", picture
    for role in ROLES:
        model = evidence.models[role]
        assert isinstance(model, Model)
        try:
            yield (
                role.capitalize(),
                heat_map(picture, last_stage_attention(model, image.to(evidence.device))[0]),
            )
        except UserError:  # A user's own network may have no stage with a grid.
            continue


def _save(panels: dict[str, Image.Image], out: Path, prefix: str) -> dict[str, str]:
    paths = {title: f"pictures/{prefix}-{title.lower()}.jpg" for title in panels}
    for title, picture in panels.items():
        with atomic(out / paths[title]) as partial:
            picture.save(partial, quality=88)
    return paths
