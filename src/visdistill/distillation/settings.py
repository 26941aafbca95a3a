"""Checks the settings of terms and schedules, whether they come from Python or from a recipe."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from visdistill.errors import UserError, suggest

T = TypeVar("T")

Positive: TypeAlias = Annotated[float, Field(gt=0)]
NonNegative: TypeAlias = Annotated[float, Field(ge=0)]
Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Field(ge=1)]

_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def checked(value: Any, kind: Any, label: str) -> Any:
    """The value as the type `kind`, so that YAML's `2e-5`, which is text, becomes a number."""
    try:
        return TypeAdapter(kind, config=_CONFIG).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        if get_origin(kind) is Literal:
            problem = suggest(str(value), get_args(kind))
        raise UserError(
            f"{label} cannot be {value!r}. {problem}{'' if problem[-1] in '.?' else '.'}"
        ) from None


def check_fields(settings: Any, owner: str) -> None:
    """Checks and converts every field of a dataclass, in place."""
    for field in fields(settings):
        if field.init:
            value = checked(getattr(settings, field.name), field.type, f"{owner}: `{field.name}`")
            setattr(settings, field.name, value)


def from_keys(build: Callable[..., T], keys: Mapping[str, Any], owner: str) -> T:
    """Calls `build` with a recipe's keys."""
    parameters = signature(build).parameters
    for key in keys:
        if key not in parameters:
            raise UserError(f"{owner} has no setting {key!r}. {suggest(str(key), parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in keys:
            raise UserError(f"{owner} needs the setting {name!r}. Add it.")
    return build(**keys)
