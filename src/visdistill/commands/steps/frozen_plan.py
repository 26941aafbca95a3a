"""`config.yaml`: the plan that an output folder belongs to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from visdistill.config.reading import read_yaml, validate
from visdistill.config.settings import MACHINE_SETTINGS, Training
from visdistill.errors import UserError, refuse_newer
from visdistill.files import write_text

FILE_NAME = "config.yaml"
FORMAT = 1
_OUTPUTS = (
    *(
        "model.json",
        "model.safetensors",
        "checkpoint.pt",
        "log.jsonl",
        "training.json",
        "results.json",
        "report.html",
    ),
    *("teacher", "baseline", "student", "export", "pictures"),
)


def write_plan(out: Path, settings: Training, inputs: dict[str, str]) -> None:
    inputs = {"command": _command(type(settings)), **inputs}
    plan = {"format": FORMAT, **settings.model_dump(mode="json"), "inputs": inputs}
    write_text(
        out / FILE_NAME, yaml.safe_dump(plan, sort_keys=False, allow_unicode=True, default_flow_style=None)
    )


def read_plan(out: Path, schema: type[Training]) -> tuple[dict[str, Any], dict[str, str]]:
    """The frozen settings and the fingerprints of the inputs; both empty for a new folder.

    A setting that is newer than the file takes its default, which must therefore be the earlier behaviour.
    """
    path = out / FILE_NAME
    if not path.exists():
        if taken := [name for name in _OUTPUTS if (out / name).exists()]:
            raise UserError(
                f"{out} already holds {', '.join(taken)}, which would be overwritten. Choose another --out."
            )
        return {}, {}
    plan = read_yaml(path)
    refuse_newer(plan, FORMAT, path)
    inputs = plan.pop("inputs", None)
    command = inputs.pop("command", None) if isinstance(inputs, dict) else None
    if command != _command(schema):
        writer = f", but by `visdistill {command}`" if command else ""
        raise UserError(f"{path} was not written by this command{writer}. Choose another --out.")
    if unknown := sorted(plan.keys() - {"format", *schema.model_fields}):
        raise UserError(f"{path} sets {', '.join(unknown)}, which this version lacks. Upgrade visdistill.")
    # Whatever the folder says, where the cache is written is up to this call.
    dropped = MACHINE_SETTINGS - {"device"} | {"format"}
    stored = validate(schema, {key: value for key, value in plan.items() if key not in dropped}, path)
    return stored.model_dump(mode="json", exclude=dropped), inputs


def require_same(out: Path, frozen: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuses to continue a folder's run as another run."""
    if lines := list(_differences(frozen, given)):
        raise UserError(
            "\n".join([f"{out} holds another run:", *lines, "Choose another --out, or delete that folder."])
        )


def _differences(frozen: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    for key, value in given.items():
        if key == "augmentation":  # It is given key by key.
            value = frozen[key] | value
        if key not in MACHINE_SETTINGS:
            yield from _compare(key, frozen.get(key), value)


def _compare(name: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _compare(f"{name}.{key}", before.get(key), now.get(key))
    elif before != now:
        yield f"  {name}: {'none' if before is None else before} before, {'none' if now is None else now} now"


def _command(schema: type[Training]) -> str:
    return schema.__name__.removesuffix("Settings").lower()
