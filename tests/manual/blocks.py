"""The fenced blocks of the README and the docs."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^( *<!-- not run: [^\n]+ -->\n+)? *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    place: str
    language: str
    text: str
    runs: bool
    """False below a line `<!-- not run: WHY -->`. Such a block is only parsed."""


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in _FENCE.finditer(text):
        line = text.count("\n", 0, match.start(2)) + 1
        yield Block(f"{page.name}:{line}", match[2], textwrap.dedent(match[3]), not match[1])


def command_lines(block):
    """The arguments of each call of `visdistill`, whatever launches it."""
    for line in block.text.replace("\\\n", " ").splitlines():
        code = re.sub(r"(^|\s)#.*", "", line)
        if call := re.search(r"(?:^|\s)visdistill (?=[a-z-])(.*?)(?: [|>&;].*)?$", code):
            yield shlex.split(call[1])
