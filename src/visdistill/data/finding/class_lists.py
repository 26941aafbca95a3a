"""Class names, with or without their values and colours, from a file or the dataset YAML."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from visdistill.data.limits import check_classes
from visdistill.data.reading.text import fold, read_json, read_lines, read_rows, tidy
from visdistill.errors import UserError

CLASS_FILE = re.compile(
    r"(_?classes|class[_ -]?(names?|list|dict|map|colou?rs|labels)(_seg)?|labels?|label[_ -]?(map|names|colou?rs|class_dict)"
    r"|names|categories|colou?r[_ -]?(s|map|table)|palette)\.(txt|csv|tsv|json)|.*\.(names|labels)"
)
_HEADING = re.compile(
    r"((class|label|category|pixel|mask)[ _]?)?(names?|ids?|index|idx|values?|colou?r|hex|rgb)|class(es)?|labels?|categor(y|ies)"
)
_INTEGER = re.compile(r"-?[0-9]+(\.0+)?")
_HEX = re.compile(r"#[0-9a-fA-F]{6}")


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
            raise UserError("A class has no name. Give each one a name.")
        for kind, values in (("value", self.keys), ("colour", self.colours)):
            if len(set(values)) < len(values):
                raise UserError(f"Two classes have the same {kind}. Give each its own.")


def parse_colour(value: Any) -> int:
    """`#rrggbb`, or red, green and blue from 0 to 255, as 0xRRGGBB."""
    if isinstance(value, str) and _HEX.fullmatch(value.strip()):
        return int(value.strip()[1:], 16)
    parts = re.split(r"[\s,;]+", value.strip("()[] ")) if isinstance(value, str) else value
    if len(parts) != 3 or not all(_INTEGER.fullmatch(str(part)) and 0 <= float(part) < 256 for part in parts):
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
    if all(isinstance(value, list) or _HEX.fullmatch(str(value)) for value in values):
        return ClassList(file, keys, colours=[parse_colour(value) for value in values])
    if not all(isinstance(value, str | int) for value in values):
        raise UserError("Classes must be a list of names, or a mapping of value to name.")
    names = [tidy(value) for value in values]
    if all(map(_INTEGER.fullmatch, names)) and not all(map(_INTEGER.fullmatch, keys)):
        keys, names = names, keys
    if all(map(_INTEGER.fullmatch, keys)):
        pairs = sorted(zip((int(float(key)) for key in keys), names, strict=True))
        keys, names = [str(key) for key, _ in pairs], [name for _, name in pairs]
    return ClassList(file, names, keys)


def read_class_file(path: str) -> ClassList:
    """One class a line: its name and, before or after that, perhaps its value or colour or both."""
    if path.lower().endswith(".json"):
        return class_list(path, read_json(path))
    if path.lower().endswith((".csv", ".tsv")):
        lines = ["\t".join(cell for cell in row if cell) for _, row in read_rows(path) if row[0][:2] != "# "]
    else:
        lines = [line for _, line in read_lines(path)]
    lines = _below_heading([line for line in lines if line.strip(",;\t|")])
    rows = [_parse_line(line) for line in lines]
    # Above a table, lines that have neither value nor colour are titles.
    first = next((index for index, (_, key, colour) in enumerate(rows) if (key, colour) != (None, None)), 0)
    table = rows[first:] if first <= 3 and len(rows) - first > first else rows
    names = [name for name, _, _ in table]
    keys = [key for _, key, _ in table if key is not None]
    colours = [colour for _, _, colour in table if colour is not None]
    if all(names) and len(colours) == len(table):
        return ClassList(path, names, keys if len(keys) == len(table) else [], colours)
    if all(names) and len(set(keys)) == len(table) and len(set(names)) > 1:
        return class_list(path, dict(zip(keys, names, strict=True)))
    if len(colours) > len(rows) / 2 or (len(keys) > len(rows) / 2 and any("\t" in line for line in lines)):
        raise UserError("Only some of its lines have a value or colour of their own. Give one on every line.")
    if len(lines) == 1:
        lines = re.split(r"[,;\t]", lines[0].strip(",;\t"))
    return ClassList(path, [tidy(line.strip(",;\t").strip('"')) for line in lines])


def _below_heading(lines: list[str]) -> list[str]:
    for index, line in enumerate(lines[:5]):
        cells = [fold(cell).strip('"') for cell in re.split(r"[\t,;|]", line.rstrip(":")) if cell.strip()]
        headings = [cell for cell in cells if _HEADING.fullmatch(cell) or cell in ("r", "g", "b")]
        if headings and (len(headings) > 1 or (index == 0 and not any(map(_INTEGER.fullmatch, cells)))):
            return lines[index + 1 :]
    return lines


def _parse_line(line: str) -> tuple[str, str | None, int | None]:
    colour = None
    triple = r"[(\[]?\b[0-9]{1,3}(?:[\s,;]+[0-9]{1,3}){2}[)\]]?"
    if match := _HEX.search(line) or re.search(
        rf"{triple}(?=[\s:\"]*$)|^{triple}(?=[\s,;]+[^\s,;0-9])", line
    ):
        colour = parse_colour(match[0])
        line = line[: match.start()] + line[match.end() :]
    line = line.strip(' \t,;:|"')
    # After a name, a mere space does not set a value apart: "class 1" is a name.
    key_first = re.fullmatch(r"(?P<key>-?[0-9]+)(?:\.0+)?(?:[\s,;:|=]+|[.)]\s+)(?P<name>.+)", line)
    if match := key_first or re.fullmatch(r"(?P<name>.+?)\s*[\t,;:|=]\s*(?P<key>-?[0-9]+)(?:\.0+)?", line):
        return tidy(match["name"].strip(' \t,;"')), str(int(match["key"])), colour
    return tidy(line), None, colour
