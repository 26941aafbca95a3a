"""Files that list classes, such as classes.txt or class_dict.csv."""

import re

from visdistill.data.finding.class_lists import HEX, INTEGER, ClassList, by_value, class_list, parse_colour
from visdistill.data.reading.text import fold, label_text, read_json, read_lines, read_rows, tidy
from visdistill.errors import UserError

CLASS_FILE = re.compile(
    r"(_?classes|class[_ -]?(names?|list|dict|map|colou?rs|labels)(_seg)?|labels?|names|categories|palette"
    r"|label[_ -]?(map|names|colou?rs|class_dict)|colou?r[_ -]?(s|map|table))\.(txt|csv|tsv|json)"
    r"|.*\.(names|labels)"
)
_HEADINGS = {
    "name": r"((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)",
    "value": r"((class|label|category|pixel|mask)[ _]?)?(ids?|index|idx|values?|code)",
    "colour": r"colou?r|hex|rgb",
    "red": "r|red",
    "green": "g|green",
    "blue": "b|blue",
}
_TITLE = re.compile(
    r"[^:]*:|[^,:\t]*\b(classes|labels|categories|names|legend)\b[^,:\t]*|name|class|label", re.IGNORECASE
)


def read_class_file(path: str) -> ClassList:
    """One class a line: its name and, before or after that, perhaps its value or colour or both."""
    if path.lower().endswith(".json"):
        return class_list(path, read_json(path))
    rows_of_cells = [row for _, row in read_rows(path) if not row[0].startswith("# ")]
    if headed := _headed_table(path, rows_of_cells):
        return headed
    if path.lower().endswith((".csv", ".tsv")):
        lines = ["\t".join(label_text(cell) for cell in row if cell) for row in rows_of_cells]
    else:
        lines = [line for _, line in read_lines(path) if line.strip(",;\t|")]
    if len(lines) > 1 and _TITLE.fullmatch(lines[0].strip(",;\t")):
        del lines[0]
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
        return by_value(path, keys, names)
    if len(colours) > len(rows) / 2 or (len(keys) > len(rows) / 2 and any("\t" in line for line in lines)):
        raise UserError("Only some of its lines have a value or colour of their own. Give one on every line.")
    if len(lines) == 1:
        lines = re.split(r"[,;\t]", lines[0].strip(",;\t"))
    return ClassList(path, [tidy(line.strip(",;\t").strip('"')) for line in lines])


def _headed_table(path: str, rows: list[list[str]]) -> ClassList | None:
    """A table whose header says which column holds what. Other columns are passed over."""
    for index, header in enumerate(rows[:5]):
        columns = {
            kind: column
            for column, cell in reversed(list(enumerate(header)))
            for kind, pattern in _HEADINGS.items()
            if re.fullmatch(pattern, fold(cell))
        }
        if "name" not in columns or len(header) < 2:
            continue
        body = [row + [""] * len(header) for row in rows[index + 1 :]]
        cells = {kind: [label_text(row[column]) for row in body] for kind, column in columns.items()}
        # In `label,name`, the label is the value.
        if all(map(INTEGER.fullmatch, cells["name"])) and "value" not in cells:
            return _headed_table(
                path, [["value" if at == columns["name"] else cell for at, cell in enumerate(header)], *body]
            )
        if not all(map(INTEGER.fullmatch, keys := cells.get("value", []))):
            raise UserError(f"Its column {header[columns['value']]!r} needs a whole number on every row.")
        channels = [cells[name] for name in ("red", "green", "blue") if name in cells]
        if colours := list(zip(*channels, strict=True)) or cells.get("colour"):
            return ClassList(path, cells["name"], keys, [parse_colour(colour) for colour in colours])
        return by_value(path, keys, cells["name"]) if keys else ClassList(path, cells["name"])
    return None


def _parse_line(line: str) -> tuple[str, str | None, int | None]:
    colour = None
    triple = r"[(\[]?\b[0-9]{1,3}(?:[\s,;]+[0-9]{1,3}){2}[)\]]?"
    if match := HEX.search(line) or re.search(rf"{triple}(?=[\s:\"]*$)|^{triple}(?=[\s,;]+[^\s,;0-9])", line):
        colour = parse_colour(match[0])
        line = line[: match.start()] + line[match.end() :]
    line = line.strip(' \t,;:|"')
    # After a name, a mere space does not set a value apart: "class 1" is a name.
    key_first = re.fullmatch(r"(?P<key>-?[0-9]+)(?:\.0+)?(?:[\s,;:|=]+|[.)]\s+)(?P<name>.+)", line)
    if match := key_first or re.fullmatch(r"(?P<name>.+?)\s*[\t,;:|=]\s*(?P<key>-?[0-9]+)(?:\.0+)?", line):
        return tidy(match["name"].strip(' \t,;"')), str(int(match["key"])), colour
    return tidy(line), None, colour
