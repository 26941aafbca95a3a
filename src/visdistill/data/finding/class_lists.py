"""Class names, with or without their values and colours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from visdistill.data.limits import check_classes
from visdistill.data.reading.text import tidy
from visdistill.errors import UserError

INTEGER = re.compile(r"-?[0-9]+(\.0+)?")
HEX = re.compile(r"#[0-9a-fA-F]{6}")


@dataclass(frozen=True)
class ClassList:
    file: str
    names: list[str]
    keys: list[str] = field(default_factory=list)
    """If given, what the labels call each name: a mask value, an id or a folder."""
    colours: list[int] = field(default_factory=list)
    """If given, each name's colour as 0xRRGGBB."""

    def __post_init__(self) -> None:
        check_classes(len(self.names))
        if not self.names or not all(self.names):
            raise UserError("It names no class, or a class has no name. Give each class a name.")
        for kind, values in (("value", self.keys), ("colour", self.colours)):
            if len(set(values)) < len(values):
                raise UserError(f"Two classes have the same {kind}. Give each its own.")


def parse_colour(value: Any) -> int:
    """`#rrggbb`, or red, green and blue from 0 to 255, as 0xRRGGBB."""
    if isinstance(value, str) and HEX.fullmatch(value.strip()):
        return int(value.strip()[1:], 16)
    parts = re.split(r"[\s,;]+", value.strip("()[] ")) if isinstance(value, str) else value
    if len(parts) != 3 or not all(INTEGER.fullmatch(str(part)) and 0 <= float(part) < 256 for part in parts):
        raise UserError(f'{value!r} is not a colour. Write [255, 0, 0] or "#ff0000", with the quotes.')
    red, green, blue = (int(float(part)) for part in parts)
    return red << 16 | green << 8 | blue


def class_list(file: str, given: Sequence[Any] | Mapping[Any, Any]) -> ClassList:
    """From a list of names, or a mapping of value to name, of name to value or of name to colour."""
    if not isinstance(given, Mapping):
        if not all(isinstance(name, str | int) for name in given):
            raise UserError("Classes must be a list of names, or a mapping of value to name.")
        return ClassList(file, [tidy(name) for name in given])
    keys, values = [tidy(key) for key in given], list(given.values())
    if all(isinstance(value, list) or HEX.fullmatch(str(value)) for value in values):
        return ClassList(file, keys, colours=[parse_colour(value) for value in values])
    if not all(isinstance(value, str | int) for value in values):
        raise UserError("Classes must be a list of names, or a mapping of value to name.")
    names = [tidy(value) for value in values]
    if all(map(INTEGER.fullmatch, names)) and not all(map(INTEGER.fullmatch, keys)):
        keys, names = names, keys
    return by_value(file, keys, names) if all(map(INTEGER.fullmatch, keys)) else ClassList(file, names, keys)


def by_value(file: str, keys: list[str], names: list[str]) -> ClassList:
    pairs = sorted(zip((int(float(key)) for key in keys), names, strict=True))
    return ClassList(file, [name for _, name in pairs], [str(key) for key, _ in pairs])
