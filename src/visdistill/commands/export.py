"""Exporting a model to ONNX, and measuring the files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from visdistill.commands.steps import teachers
from visdistill.commands.steps.budgets import require_budgets
from visdistill.commands.steps.building import ModelSpec, is_model_folder
from visdistill.commands.steps.evidence import Evidence
from visdistill.commands.steps.loading import open_with_data, open_without_data
from visdistill.commands.steps.opening import Data, data_name
from visdistill.commands.steps.own_outputs import replacing_own
from visdistill.commands.steps.planning import plan
from visdistill.commands.steps.quantising import WORKSHOP, Tutor
from visdistill.commands.steps.shipping import FP32_FILE, INT8_FILE, write_files
from visdistill.config.budgets import Budgets
from visdistill.config.export_settings import ExportSettings
from visdistill.config.reading import validate
from visdistill.config.settings import DistillSettings
from visdistill.console import say
from visdistill.data.catalog import Catalog
from visdistill.errors import UserError
from visdistill.models.folder import WEIGHTS_FILE
from visdistill.models.model import Model
from visdistill.reporting import wording
from visdistill.tasks import TASKS
from visdistill.training.evaluation import scored_split

BILL_FILE = "export.json"


def export(
    model: ModelSpec,
    data: Data | None = None,
    out: str | Path = ".",
    *,
    raw: bool = False,
    trust: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Writes `out/model.onnx`, once it has given PyTorch's answers on images of `data`, or else on noise.

    `int8=True` or `qat=True` adds model.int8.onnx. With `data`, the files' bill is written to export.json.
    With `raw`, a detector's file stops before non-maximum suppression. `options` are the fields of
    `ExportSettings`.
    """
    out, teacher = Path(out), options.get("teacher")
    given = {key: value for key, value in options.items() if value is not None}
    settings = validate(
        ExportSettings, given | ({"teacher": "module"} if isinstance(teacher, nn.Module) else {}), "Options"
    )
    _require_inputs(settings, data)
    if data is None:
        opened, catalog = open_without_data(model, settings, trust), None
    else:
        opened, catalog = open_with_data(model, data, settings, trust)
    if not isinstance(opened, Model):
        raise UserError(f"{model} is exported already. Give its model folder.")
    if raw and not TASKS[opened.card.task].raw_outputs:
        raise UserError(f"--raw is for detectors. A {opened.card.task} model's output is raw already.")
    scored = catalog is not None and bool(catalog.splits[scored_split(catalog)])
    if not scored and _limits(settings):
        raise UserError(
            f"{_limits(settings)[0]} is checked on a val or test split. Give --data that has one."
        )
    # Fine-tuning takes a label's index for that of the model's output.
    tunable = catalog is not None and opened.card.classes == catalog.classes
    if settings.qat and not tunable:
        raise UserError(
            "--qat needs a model with the data's classes, in the data's order. Give the --data that it "
            "learned, or use --int8."
        )

    # To the end, so that no other export replaces the files that the bill describes.
    with replacing_own(out, [out / name for name in (FP32_FILE, INT8_FILE, BILL_FILE)]):
        tutor = (
            None
            if teacher is None or data is None
            else tutor_for(opened, teacher, data, out, settings, trust, catalog)
        )
        (out / BILL_FILE).unlink(missing_ok=True)  # It would describe other files.
        shipped = write_files(opened, catalog, out, settings, tutor if tunable else None, raw)
        say(f"{shipped.fp32} ({wording.file_size(shipped.fp32.stat().st_size)}) gives PyTorch's answers.")
        if data is None or catalog is None or not scored:
            return shipped.fp32

        evidence = Evidence(catalog, data_name(data), opened.mean.device)
        if tutor:
            evidence.score("teacher", tutor[1], _weights_file(teacher))
        evidence.score("student", opened, _weights_file(model))
        evidence.score_files(shipped.fp32, shipped.int8)
        results = evidence.record(
            out / BILL_FILE, settings, exported="student", quantisation=shipped.quantisation
        )
    require_budgets(results)
    return shipped.fp32


def tutor_for(
    model: Model,
    teacher: ModelSpec,
    data: Data,
    out: Path,
    settings: ExportSettings,
    trust: Sequence[str],
    checked: Catalog | None = None,
) -> Tutor:
    """The teacher, with the job that `distill` would plan for a model of this size."""
    card = model.card
    options: dict[str, Any] = {"task": card.task, "size": card.input_size, "max_side": card.max_side}
    options |= {"teacher": teacher, "device": settings.device}
    job = plan(DistillSettings, data, out / WORKSHOP, None, trust, options, checked)
    job.settings = job.settings.model_copy(
        update={"max_side": card.max_side, "class_map": settings.class_map}
    )
    opened = teachers.as_given(job)
    teachers.require_knowledge(job, opened)
    return job, opened


def _require_inputs(settings: ExportSettings, data: Data | None) -> None:
    quantised = settings.int8 or settings.qat
    if data is None and (quantised or settings.teacher):
        raise UserError(
            "--int8, --qat and --teacher need the model's training images. Give them with --data."
        )
    if (settings.qat or settings.qat_epochs) and not settings.teacher:
        raise UserError("--qat fine-tunes under a teacher. Give its model folder with --teacher.")
    if settings.max_gap is not None and not settings.teacher:
        raise UserError("--max-gap compares with a teacher. Give its model folder with --teacher.")
    if (settings.max_drop is not None or settings.qat_epochs) and not quantised:
        raise UserError("--max-drop and --qat-epochs are for an int8 file. Add --int8.")


def _limits(settings: Budgets) -> list[str]:
    return [wording.flag(name) for name in Budgets.model_fields if getattr(settings, name) is not None]


def _weights_file(spec: Any) -> Path | None:
    return Path(spec) / WEIGHTS_FILE if isinstance(spec, str | Path) and is_model_folder(spec) else None
