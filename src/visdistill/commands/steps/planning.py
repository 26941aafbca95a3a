"""From a command's arguments to a job."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from visdistill.commands.steps.frozen_plan import read_plan, require_same
from visdistill.commands.steps.job import Job, S
from visdistill.commands.steps.layering import given_settings, with_defaults
from visdistill.commands.steps.opening import Data, data_name, open_usable
from visdistill.config.reading import merge, validate
from visdistill.config.settings import MACHINE_SETTINGS, MODEL_SETTINGS, Training
from visdistill.data.catalog import Catalog, Item
from visdistill.data.windows import tiles
from visdistill.errors import UserError
from visdistill.fingerprints import digest, tensor_digests
from visdistill.models.folder import WEIGHTS_FILE
from visdistill.tasks import TASKS
from visdistill.tasks.task import Task
from visdistill.training.evaluation import spread
from visdistill.training.hardware import choose_device, hardware_of

_TILE_SIDE = 1024


def plan(
    schema: type[S],
    source: Data,
    out: Path,
    config: str | Path | None,
    trust: Sequence[str],
    options: dict[str, Any],
) -> Job[S]:
    """A new plan, or the one that `out` holds if the arguments agree with it."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("The commands train in one process. Start them without torchrun.")
    modules = {key: value for key, value in options.items() if isinstance(value, nn.Module)}
    options = {key: value for key, value in options.items() if value is not None}
    options |= {key: f"module:{type(module).__name__}" for key, module in modules.items()}
    given = given_settings(schema, config, options)
    frozen, frozen_inputs = read_plan(out, schema)
    if frozen:
        # `auto` is how a decided value was asked for.
        given = {key: value for key, value in given.items() if value != "auto" or key in MACHINE_SETTINGS}
        require_same(out, frozen, given)
    settings = validate(schema, merge(frozen, given), "Settings")
    trusted = _trusted(settings, options, trust)

    device, name = choose_device(settings.device), data_name(source)
    data = open_usable(source, settings.task, getattr(settings, "unlabelled", None), out)
    for split in ("train", "val"):
        if not data.splits.get(split):
            raise UserError(f"{name} has no labelled images for `{split}`. Training needs both splits.")
    task = TASKS[data.task]
    labelled, unlabelled = _training_items(data, task, settings)
    if not frozen:
        defaults = task.defaults(data, hardware_of(device)) | {"task": task.name}
        values = with_defaults(schema, defaults, given, len(labelled), len(unlabelled))
        settings = validate(schema, values, "Settings")
    if settings.augmentation.mixup and not task.blends:
        raise UserError(f"Mixup is for classification. For {task.name}, use `cutmix`.")

    job = Job(settings, data, name, task, device, out, labelled, unlabelled, trusted, modules)
    job.inputs = _fingerprints(job)
    if frozen:
        require_same(out, frozen_inputs, job.inputs, show_values=False)
    return job


def _trusted(settings: Training, options: dict[str, Any], trust: Sequence[str]) -> list[str]:
    """The functions that may be imported. Code that a file names runs only if the user names it too."""
    typed = [spec for key in MODEL_SETTINGS if (spec := str(options.get(key))).startswith("py:")]
    trusted = [name.removeprefix("py:") for name in (*([trust] if isinstance(trust, str) else trust), *typed)]
    for key in MODEL_SETTINGS:
        if (spec := getattr(settings, key, None) or "").startswith("py:") and spec[3:] not in trusted:
            raise UserError(f"A settings file would run {spec}. If you trust it, add --trust {spec[3:]}.")
    return trusted


def _training_items(data: Catalog, task: Task, settings: Training) -> tuple[list[Item], list[Item]]:
    def cut(items: list[Item]) -> list[Item]:
        return (
            [tile for item in items for tile in tiles(item, _TILE_SIDE)]
            if task.dense and data.scenes
            else items
        )

    items = cut(data.splits["train"])
    # Evenly spaced, so that every class folder and every video keeps its share of the labels.
    labelled = spread(items, max(1, round(settings.label_fraction * len(items))))
    kept = set(map(id, labelled))
    return labelled, [item for item in items if id(item) not in kept] + cut(data.unlabelled)


def _fingerprints(job: Job[Training]) -> dict[str, str]:
    items = (*job.labelled, *job.unlabelled)
    contents = [(item.name, item.fingerprint) for item in items]
    found = {"training data": digest(job.data.classes, job.data.bands, job.data.nodata, contents)}
    for key in MODEL_SETTINGS:
        if not (spec := getattr(job.settings, key, None)):
            continue
        path = Path(spec)
        file = path / WEIGHTS_FILE if path.is_dir() else path
        if key in job.modules:
            found[key] = digest(tensor_digests(job.modules[key]))
        elif file.is_file():
            with file.open("rb") as stream:
                found[key] = hashlib.file_digest(stream, "sha256").hexdigest()
    return found
