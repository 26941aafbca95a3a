"""Settings that may be written as text on the command line, or as values in YAML and Python."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from visdistill.config.recipe import Recipe, read_recipe


def _size(value: Any) -> Any:
    if not isinstance(value, str | int):
        return value
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[x×,]\s*(\d+)\s*)?", str(value), re.IGNORECASE)):
        raise ValueError(f"{value!r} is not a size. Write height x width, such as 224x288.")
    return match[1], match[2] or match[1]


def _listed(value: Any) -> Any:
    parts = value.split(",") if isinstance(value, str) else value
    return [str(part).strip() for part in parts] if isinstance(parts, list | tuple) else parts


def _class_map(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(ours): [theirs] if isinstance(theirs, str) else theirs for ours, theirs in value.items()}
    if not isinstance(value, str | list | tuple | None):
        return value
    renames: dict[str, list[str]] = {}
    for pair in _listed(value or []):
        ours, _, theirs = pair.partition("=")
        if not theirs:
            raise ValueError(
                f"{pair!r} is not a pair. Write your class=the model's, such as pedestrian=person."
            )
        renames.setdefault(ours.strip(), []).append(theirs.strip())
    return renames


Side = Annotated[int, Field(ge=16)]
SizeText = Annotated[tuple[Side, Side], BeforeValidator(_size)]
Names = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
Scales = Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed), Field(min_length=1)]
ClassMap = Annotated[dict[str, list[str]], BeforeValidator(_class_map)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Folder = Annotated[Path, AfterValidator(Path.resolve)]
RecipeText = Annotated[Recipe, BeforeValidator(lambda v: read_recipe(v) if isinstance(v, str | Path) else v)]
