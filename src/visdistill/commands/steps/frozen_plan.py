"""`config.yaml`: the plan that an output folder belongs to."""

from pathlib import Path
from typing import Any

import yaml

from visdistill.config.reading import read_yaml
from visdistill.config.settings import MACHINE_SETTINGS, Training
from visdistill.errors import UserError
from visdistill.files import write_text

FILE_NAME = "config.yaml"
FORMAT = 1
_OUTPUTS = ("model.safetensors", "results.json", "report.html", "teacher", "baseline", "student", "export")


def write_plan(out: Path, settings: Training, inputs: dict[str, str]) -> None:
    plan = {"format": FORMAT, **settings.model_dump(mode="json"), "inputs": inputs}
    write_text(
        out / FILE_NAME, yaml.safe_dump(plan, sort_keys=False, allow_unicode=True, default_flow_style=None)
    )


def read_plan(out: Path, schema: type[Training]) -> tuple[dict[str, Any], dict[str, str]]:
    """The frozen settings and the fingerprints of the inputs; both empty for a new folder."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder.")
    if not (out / FILE_NAME).exists():
        if taken := [name for name in _OUTPUTS if (out / name).exists()]:
            raise UserError(
                f"{out} already holds {', '.join(taken)}, which would be overwritten. Choose another --out."
            )
        return {}, {}
    plan = read_yaml(out / FILE_NAME)
    version, inputs = plan.pop("format", None), plan.pop("inputs", None)
    if isinstance(version, int) and version > FORMAT:
        raise UserError(
            f"{out / FILE_NAME} has format {version}, but this version reads {FORMAT}. Upgrade visdistill."
        )
    if inputs is None or plan.keys() != schema.model_fields.keys():
        raise UserError(f"{out / FILE_NAME} was not written by this command. Choose another --out.")
    # Whatever the folder says, where the cache is written is up to this call.
    return {
        key: value for key, value in plan.items() if key not in MACHINE_SETTINGS or key == "device"
    }, inputs


def require_same(out: Path, frozen: dict[str, Any], given: dict[str, Any], show_values: bool = True) -> None:
    """Refuses to continue a folder's run as another run."""
    if "augmentation" in given:
        given = given | {"augmentation": frozen["augmentation"] | given["augmentation"]}
    changed = [
        key for key, value in given.items() if key not in MACHINE_SETTINGS and value != frozen.get(key)
    ]
    if changed:
        lines = [
            f"  {key}: {frozen[key]} before, {given[key]} now" if show_values else f"  {key} changed"
            for key in changed
        ]
        raise UserError(
            "\n".join([f"{out} holds another run:", *lines, "Choose another --out, or delete that folder."])
        )
