"""Settings from their layers: task defaults, then the recipe, the config file and the options."""

from pathlib import Path
from typing import Any

from visdistill.commands.steps.frozen_plan import FORMAT
from visdistill.config.reading import merge, read_yaml, validate
from visdistill.config.recipe import read_recipe
from visdistill.config.settings import MACHINE_SETTINGS, MODEL_SETTINGS, Training
from visdistill.errors import UserError, refuse_newer

_MOST_DEFAULT_PASSES = 100
_NOT_FOR_RECIPES = {*MACHINE_SETTINGS, *MODEL_SETTINGS, "co_teachers", "unlabelled", "task", "minutes"}
_LENGTHS = {"epochs", "teacher_epochs"}


def given_settings(
    schema: type[Training], config: str | Path | None, options: dict[str, Any]
) -> dict[str, Any]:
    """What the user asked for, checked and in one spelling."""
    stored = read_yaml(Path(config)) if config else {}
    refuse_newer(stored, FORMAT, config)
    # A run's own config.yaml can start another run, on other inputs.
    stored = {key: value for key, value in stored.items() if key not in ("inputs", "format")}
    if options.keys() & _LENGTHS:
        if "minutes" in options:
            raise UserError("--minutes chooses --epochs and --teacher-epochs. Give either it or them.")
        stored.pop("minutes", None)
    if options.get("minutes") or stored.get("minutes"):
        stored = {key: value for key, value in stored.items() if key not in _LENGTHS}
    return merge(_checked(schema, stored, config), _checked(schema, options, "Options"))


def with_defaults(
    schema: type[Training], defaults: dict[str, Any], given: dict[str, Any], labelled: int, unlabelled: int
) -> dict[str, Any]:
    if "recipe" in schema.model_fields:
        recipe = given.get("recipe") or read_recipe(defaults["recipe"]).model_dump(mode="json")
        source = f"Recipe {recipe['name']}"
        if fixed := _NOT_FOR_RECIPES & recipe["settings"].keys():
            raise UserError(f"{source} sets {', '.join(sorted(fixed))}. Give that as an option.")
        given = merge(_checked(schema, recipe["settings"], source), given, {"recipe": recipe})

    # The default length is a number of images seen, whatever the data's size; less for a very small set.
    seen = min(defaults["steps"] * defaults["batch_size"], _MOST_DEFAULT_PASSES * (labelled + unlabelled))
    epochs = float(f"{seen / labelled:.2g}")
    share = defaults["teacher_steps"] / defaults["steps"]
    lengths = {"epochs": epochs, "teacher_epochs": round(given.get("epochs", epochs) * share, 4)}
    defaults = defaults | lengths | {"model": defaults["student"]}
    return merge({key: value for key, value in defaults.items() if key in schema.model_fields}, given)


def _checked(schema: type[Training], values: dict[str, Any], source: object) -> dict[str, Any]:
    checked = validate(schema, values, source)
    recipe = {"recipe": checked.model_dump(mode="json")["recipe"]} if "recipe" in values else {}
    return checked.model_dump(mode="json", exclude_unset=True) | recipe
