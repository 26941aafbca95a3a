"""From a command's arguments to a job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from visdistill import ranks
from visdistill.commands.steps.building import build
from visdistill.commands.steps.choosing import choose_student
from visdistill.commands.steps.frozen_plan import read_plan, require_same
from visdistill.commands.steps.inputs import fingerprints
from visdistill.commands.steps.job import Job, S
from visdistill.commands.steps.layering import given_settings, with_defaults
from visdistill.commands.steps.opening import Data, data_name, open_usable
from visdistill.config.budgets import DeviceBudgets
from visdistill.config.reading import merge, validate
from visdistill.config.settings import (
    MACHINE_SETTINGS,
    MODEL_SETTINGS,
    DistillSettings,
    RunSettings,
    Training,
    teacher_key,
)
from visdistill.data.catalog import Catalog, Item
from visdistill.data.windows import tiles
from visdistill.errors import UserError
from visdistill.models.guided import has_taught_guide
from visdistill.models.model import Model
from visdistill.models.weights import card_beside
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
    checked: Catalog | None = None,
) -> Job[S]:
    """A new plan, or the one that `out` holds if the arguments agree with it.

    `checked` is the `source`, if the caller has opened it already.
    """
    options, modules = _without_modules(options)
    given = given_settings(schema, config, options)
    frozen, frozen_inputs = read_plan(out, schema)
    if frozen:
        # `auto` is how a decided value was asked for.
        given = {key: value for key, value in given.items() if value != "auto" or key in MACHINE_SETTINGS}
    settings = validate(schema, merge(frozen, given), "Settings")
    trusted = _trusted(settings, options, trust)

    device, name = choose_device(settings.device), data_name(source)
    extra = getattr(settings, "unlabelled", None)
    data = checked or ranks.main_first(lambda: open_usable(source, settings.task, extra, out))
    for split in ("train", "val"):
        if not data.splits.get(split):
            raise UserError(f"{name} has no labelled images for `{split}`. Training needs both splits.")
    task = TASKS[data.task]
    labelled, unlabelled = _training_items(data, task, settings)
    if not frozen:
        defaults: dict[str, Any] = task.defaults(data, hardware_of(device)) | {"task": task.name}
        if isinstance(settings, DistillSettings):
            teacher = modules.get("teacher", settings.teacher or defaults["teacher"])
            needs_answers = bool(unlabelled) or settings.averages_answers
            guided = _is_guided(teacher, settings.teacher_weights)
            defaults["recipe"] = task.default_recipe(guided, hardware_of(device), needs_answers)
        values = with_defaults(schema, defaults, given, len(labelled), len(unlabelled))
        settings = validate(schema, values, "Settings")
    _require_suitable(settings, task)

    job = Job(settings, data, name, task, device, out, labelled, unlabelled, trusted, modules)
    if not frozen and "student" not in given and isinstance(settings, RunSettings):
        job.settings = settings.model_copy(
            update={"student": _student_within_budgets(job, defaults["students"])}
        )
    job.inputs = fingerprints(data, job.settings, modules)
    if frozen:
        # More seeds only add to a run.
        asked = {key: value for key, value in given.items() if key != "seeds"}
        require_same(out, frozen | frozen_inputs, asked | dict.fromkeys(frozen_inputs) | job.inputs)
    return job


def image_counts(job: Job[Any]) -> dict[str, Any]:
    """What the results say of the training images."""
    return {"labelled": len(job.labelled), "unlabelled": len(job.unlabelled), "synthetic": job.synthetic}


def _without_modules(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, nn.Module]]:
    """The options that were given, with a name in place of each module, and those modules by setting."""
    modules: dict[str, nn.Module] = {}

    def named(key: str, value: Any) -> Any:
        if key == "teacher" and isinstance(value, list | tuple):
            return [named(teacher_key(index), member) for index, member in enumerate(value)]
        if not isinstance(value, nn.Module):
            return value
        modules[key] = value
        return f"module:{type(value).__name__}"

    return {key: named(key, value) for key, value in options.items() if value is not None}, modules


def _is_guided(spec: str | nn.Module, weights: str | None) -> bool:
    """A frozen guide with random weights has nothing to teach, however well the rest is trained."""
    if weights == "none" or (isinstance(spec, nn.Module) and not isinstance(spec, Model)):
        return False
    card = card_beside(weights) or (spec.card if isinstance(spec, Model) else card_beside(str(spec)))
    return has_taught_guide(card.architecture, card.options) if card else has_taught_guide(str(spec), {})


def _require_suitable(settings: Training, task: Task) -> None:
    if settings.augmentation.mixup and not task.blends:
        raise UserError(f"Mixup is for classification. For {task.name}, use `cutmix`.")
    if not isinstance(settings, DistillSettings):
        return
    wanted = {
        "Several teachers": settings.co_teachers and not task.averages,
        "--teacher-flip": settings.teacher_flip and "flip" not in task.averages,
        "--teacher-scales": settings.teacher_scales != (1,) and "scales" not in task.averages,
    }
    if unsuitable := [name for name, wrong in wanted.items() if wrong]:
        raise UserError(f"{' and '.join(unsuitable)} cannot be used for {task.name}. Leave that out.")
    if settings.co_teachers and settings.teacher_weights not in (None, "none"):
        raise UserError("--teacher-weights is for one teacher. Give each of several as a model folder.")


def _student_within_budgets(job: Job[Any], candidates: list[str]) -> str:
    settings = job.settings
    if not any(getattr(settings, budget) for budget in DeviceBudgets.model_fields):
        return settings.student

    def make(name: str) -> Model:
        # Size and speed do not depend on the weights, so none are downloaded.
        changes = {"student": name, "student_weights": "none"}
        return build(replace(job, settings=settings.model_copy(update=changes)), "student")

    example = job.task.example(job.data.splits["val"][0], make(candidates[-1]).card)
    return ranks.on_main(lambda: choose_student(candidates, make, example, settings))


def _trusted(settings: Training, options: dict[str, Any], trust: Sequence[str]) -> list[str]:
    """The functions that may be imported. Code that a file names runs only if the user names it too."""
    given = [options.get(key) for key in MODEL_SETTINGS]
    names = (name for value in given for name in (value if isinstance(value, list) else [value]))
    typed = [name for name in map(str, names) if name.startswith("py:")]
    trusted = [name.removeprefix("py:") for name in (*([trust] if isinstance(trust, str) else trust), *typed)]
    for spec in settings.models().values():
        if spec.startswith("py:") and spec[3:] not in trusted:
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
