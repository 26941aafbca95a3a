"""Teacher outputs on disk, one file for each input."""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from visdistill.files import atomic
from visdistill.fingerprints import digest
from visdistill.structures import Signals

FORMAT = 1


class Store:
    """A file's name is a hash of all that decides its contents, so a stale entry is never found."""

    def __init__(self, root: Path, teacher: str, signals: list[str]) -> None:
        self.folder = root / digest(FORMAT, teacher, signals)

    def has(self, key: str) -> bool:
        try:
            with safe_open(self._path(key), "pt"):
                return True
        except (FileNotFoundError, SafetensorError):  # A damaged entry is computed again.
            return False

    def load(self, key: str) -> Signals:
        return load_file(self._path(key))

    def save(self, key: str, signals: Signals) -> None:
        with atomic(self._path(key)) as partial:
            save_file({name: _compact(value) for name, value in signals.items()}, partial)

    def room(self) -> int:
        """Bytes that this store may take: what it holds already, and half of the free disk."""
        existing = next(
            folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists()
        )
        held = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
        return held + shutil.disk_usage(existing).free // 2

    def _path(self, key: str) -> Path:
        return self.folder / f"{digest(key)}.safetensors"


def bytes_a_row(signals: Signals) -> int:
    return sum(_compact(value[0]).nbytes for value in signals.values())


def _compact(value: Tensor) -> Tensor:
    if value.is_floating_point():
        limit = torch.finfo(torch.float16).max
        value = value.float().clamp(-limit, limit).half()
    return value.cpu().clone(memory_format=torch.contiguous_format)
