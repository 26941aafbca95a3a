"""A run folder as the report reads it. It may be someone else's, so nothing outside it is ever opened."""

import json
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from visdistill.errors import UserError
from visdistill.reporting.records import Results

_LARGEST_PICTURE = (640, 640)


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


class SavedRun:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder.resolve()
        self.name = name
        self.results = Results.read(folder)

    def settings(self) -> str:
        return self._text("config.yaml")

    def log(self, role: str) -> list[dict[str, Any]]:
        """Empty for a role that was not trained in this run."""
        try:
            return [json.loads(line) for line in self._text(f"{role}/log.jsonl").splitlines()]
        except json.JSONDecodeError as error:
            raise UserError(f"{self.folder / role}/log.jsonl is damaged. Delete it to go without.") from error

    def picture(self, relative: str) -> str | None:
        """A picture, small enough to embed, as a data URI. `None` if it is missing or damaged."""
        try:
            with Image.open(self._inside(relative), formats=("PNG", "JPEG")) as stored:
                picture = stored.convert("RGB")
        except OSError:
            return None
        picture.thumbnail(_LARGEST_PICTURE)
        encoded = BytesIO()
        picture.save(encoded, "JPEG", quality=88, subsampling=0)
        return data_uri(encoded.getvalue(), "image/jpeg")

    def _text(self, relative: str) -> str:
        path = self._inside(relative)
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""

    def _inside(self, relative: str) -> Path:
        path = (self.folder / relative).resolve()
        if not path.is_relative_to(self.folder):
            raise UserError(
                f"{relative} leads outside the run folder {self.folder}, and a report embeds only a run's"
                " own files. Copy the file into the folder, or remove the reference."
            )
        return path
