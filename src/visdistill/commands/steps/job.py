"""From a command's options to a frozen plan."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from visdistill.commands.steps.frozen_plan import read_plan, require_same, write_plan
from visdistill.commands.steps.opening import Data, data_name, open_usable
from visdistill.config.reading import merge, read_yaml, validate
from visdistill.config.recipe import read_recipe
from visdistill.config.settings import MACHINE_SETTINGS, Training
from visdistill.data.catalog import Catalog, Item
from visdistill.data.windows import tiles
from visdistill.errors import UserError
from visdistill.fingerprints import digest, tensor_digests
from visdistill.tasks import TASKS
from visdistill.tasks.task import Task
from visdistill.training.evaluation import spread
from visdistill.training.hardware import choose_device, hardware_of, loader_workers

S = TypeVar("S", bound=Training, covariant=True)

_MODEL_KEYS = ("model", "teacher", "student", "weights", "teacher_weights", "student_weights")
_MOST_DEFAULT_PASSES = 100
_TILE_SIDE = 1024


@dataclass
class Job(Generic[S]):
    """A training command with everything about it decided."""

    settings: S
    data: Catalog
    name: str
    task: Task
    device: torch.device
    out: Path
    labelled: list[Item]
    unlabelled: list[Item]
    trust: list[str]
    modules: dict[str, nn.Module]
    """Models that were passed as objects, by setting."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the data and the starting weights."""
    synthetic: bool = False

    @property
    def workers(self) -> int:
        return loader_workers(self.device) if self.settings.workers is None else self.settings.workers

    def steps(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * len(self.labelled) / self.settings.batch_size, 2)))

    def spec(self, key: str) -> str | nn.Module:
        return self.modules.get(key, getattr(self.settings, key))

    def freeze(self, **decided: Any) -> None:
        self.settings = self.settings.model_copy(update=decided)
        write_plan(self.out, self.settings, self.inputs)


def plan(
    schema: type[S],
    source: Data,
    out: Path,
    config: str | Path | None,
    trust: Sequence[str],
    options: dict[str, Any],
) -> Job[S]:
    """Task defaults, then the recipe, the config file and the options; or the plan that `out` holds."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "The commands train in one process. Start them without torchrun or accelerate launch."
        )
    modules = {key: value for key, value in options.items() if isinstance(value, nn.Module)}
    options = {key: value for key, value in options.items() if value is not None}
    options |= {key: f"module:{type(module).__name__}" for key, module in modules.items()}
    given = merge(
        _given(schema, _read_config(Path(config)), config) if config else {}, _given(schema, options)
    )
    frozen, frozen_inputs = read_plan(out, schema)
    if frozen:
        # `auto` is how a decided value was asked for.
        given = {key: value for key, value in given.items() if value != "auto" or key in MACHINE_SETTINGS}
        require_same(out, frozen, given)
    asked = validate(schema, merge(frozen, given), "Settings")

    device = choose_device(asked.device)
    data = open_usable(source, asked.task, getattr(asked, "unlabelled", None), out)
    for split in ("train", "val"):
        if not data.splits.get(split):
            raise UserError(
                f"{data_name(source)} has no labelled images for `{split}`. Training needs both splits."
            )
    task = TASKS[data.task]
    labelled, unlabelled = _training_items(data, task, asked)
    if not frozen:
        defaults = task.defaults(data, hardware_of(device))
        asked = validate(
            schema,
            _resolve(schema, defaults, given, len(labelled), len(unlabelled)) | {"task": task.name},
            "Settings",
        )
    if asked.augmentation.mixup and not task.blends:
        raise UserError(f"Mixup is for classification. For {task.name}, use `cutmix`.")

    trusted = [name.removeprefix("py:") for name in ([trust] if isinstance(trust, str) else trust)]
    # Code that a file names runs only if the user names it too.
    named = [
        str(value)[3:]
        for key, value in options.items()
        if key in _MODEL_KEYS and str(value).startswith("py:")
    ]
    job = Job(
        asked, data, data_name(source), task, device, out, labelled, unlabelled, [*trusted, *named], modules
    )
    for spec in (getattr(asked, key, "") for key in ("model", "teacher", "student")):
        if spec.startswith("py:") and spec[3:] not in job.trust:
            raise UserError(
                f"A settings file names {spec}, which runs that code. If you trust it, add --trust "
                f"{spec[3:]}."
            )
    job.inputs = _fingerprints(job)
    if frozen:
        require_same(out, frozen_inputs, job.inputs, show_values=False)
    return job


def _read_config(path: Path) -> dict[str, Any]:
    """A run's own config.yaml can start another run, on other inputs."""
    return {key: value for key, value in read_yaml(path).items() if key not in ("inputs", "format")}


def _given(schema: type[Training], values: dict[str, Any], source: object = "Options") -> dict[str, Any]:
    """The values, checked and in one spelling."""
    checked = validate(schema, values, source)
    recipe = {"recipe": checked.model_dump(mode="json")["recipe"]} if "recipe" in values else {}
    return checked.model_dump(mode="json", exclude_unset=True) | recipe


def _resolve(
    schema: type[Training], defaults: dict[str, Any], given: dict[str, Any], labelled: int, unlabelled: int
) -> dict[str, Any]:
    if "recipe" in schema.model_fields:
        recipe = given.get("recipe") or read_recipe(defaults["recipe"]).model_dump(mode="json")
        if fixed := MACHINE_SETTINGS.union(_MODEL_KEYS, ["unlabelled", "task"]).intersection(
            recipe["settings"]
        ):
            raise UserError(
                f"Recipe {recipe['name']} sets {', '.join(sorted(fixed))}. Give that as an option."
            )
        given = merge(
            _given(schema, recipe["settings"], f"Recipe {recipe['name']}"), given, {"recipe": recipe}
        )

    # The default length is a number of images seen, whatever the data's size; less for a very small set.
    seen = min(defaults["steps"] * defaults["batch_size"], _MOST_DEFAULT_PASSES * (labelled + unlabelled))
    epochs = float(f"{seen / labelled:.2g}")
    share = defaults["teacher_steps"] / defaults["steps"]
    lengths = {"epochs": epochs, "teacher_epochs": round(given.get("epochs", epochs) * share, 4)}
    defaults = defaults | lengths | {"model": defaults["student"]}
    return merge({key: value for key, value in defaults.items() if key in schema.model_fields}, given)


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
    for key in _MODEL_KEYS:
        if not (spec := getattr(job.settings, key, None)):
            continue
        path = Path(spec)
        file = path / "model.safetensors" if path.is_dir() else path
        if key in job.modules:
            found[key] = digest(tensor_digests(job.modules[key]))
        elif file.is_file():
            with file.open("rb") as stream:
                found[key] = hashlib.file_digest(stream, "sha256").hexdigest()
    return found
