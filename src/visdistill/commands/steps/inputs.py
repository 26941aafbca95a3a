"""Fingerprints of a run's data and starting weights, short enough to show when they differ."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from visdistill.config.settings import Training
from visdistill.data.catalog import Catalog
from visdistill.data.reading.text import listing
from visdistill.fingerprints import digest, tensor_digests

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "model.json", "*config.json")


def fingerprints(data: Catalog, settings: Training, modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """Every split counts: validation decides what is shipped, and results.json holds the test scores."""
    found = {
        "data classes": f"{listing(data.classes, 3)} ({_short(data.classes)})",
        "data bands": f"{listing(data.bands, 4)} ({_short(data.bands, data.nodata)})",
    }
    for split, items in (data.splits | {"unlabelled": data.unlabelled}).items():
        if contents := [(item.name, item.fingerprint) for item in items]:
            found[f"{split} images"] = f"{len(items):,} ({_short(contents)})"
    for key, spec in settings.models().items():
        if key in modules:
            found[f"{key} content"] = _short(tensor_digests(modules[key]))
        elif files := _files(spec):
            found[f"{key} content"] = _short([file_digest(file) for file in files])
    return found


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def _files(spec: str) -> list[Path]:
    """What a MODEL or its weights are read from, if that is on this disk."""
    path = Path(spec.rpartition("hf:")[2].removeprefix("abn:"))
    if path.is_dir():
        return sorted(file for pattern in _MODEL_FILES for file in path.glob(pattern))
    return [path] if path.is_file() else []


def _short(*parts: object) -> str:
    return digest(*parts)[:16]
