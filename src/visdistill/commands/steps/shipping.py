"""Writing the files that go to a device, unless they are there already."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from visdistill.commands.steps.inputs import file_digest
from visdistill.commands.steps.own_outputs import replacing_own
from visdistill.commands.steps.quantising import WORKSHOP, Quantising, Tutor, clear_workshop
from visdistill.commands.steps.trial_images import TrialImages
from visdistill.config.exporting import Exporting
from visdistill.console import say
from visdistill.data.catalog import Catalog
from visdistill.deploy.export import Form, to_onnx
from visdistill.files import atomic, write_json
from visdistill.fingerprints import digest
from visdistill.models.custom import PASSED
from visdistill.models.folder import weights_fingerprint
from visdistill.models.model import Model
from visdistill.reporting.records import QuantisationRecord
from visdistill.tasks import TASKS
from visdistill.training.evaluation import spread

FP32_FILE, INT8_FILE = "model.onnx", "model.int8.onnx"

_ORIGINS = ".origins"
_COMPARED_IMAGES = 3


class Shipped(NamedTuple):
    fp32: Path
    int8: Path | None
    quantisation: QuantisationRecord | None


class _Origins(BaseModel):
    """Digests of all that each file was made from. An entry is cleared before its file is replaced."""

    fp32: str | None = None
    int8: str | None = None
    quantisation: QuantisationRecord | None = None

    @classmethod
    def read(cls, out: Path) -> "_Origins":
        with suppress(OSError, ValueError):
            return cls.model_validate_json((out / _ORIGINS).read_bytes())
        return cls()

    def update(self, out: Path, **entries: object) -> None:
        for name, value in entries.items():
            setattr(self, name, value)
        write_json(out / _ORIGINS, self.model_dump(mode="json"))


def ship(model: Model, data: Catalog, out: Path, settings: Exporting, tutor: Tutor | None = None) -> Shipped:
    with replacing_own(out, [out / FP32_FILE, out / INT8_FILE]):
        return write_files(model, data, out, settings, tutor)


def write_files(
    model: Model,
    data: Catalog | None,
    out: Path,
    settings: Exporting,
    tutor: Tutor | None,
    raw: bool = False,
) -> Shipped:
    """Writes model.onnx and, if `settings` ask for it and there is `data`, model.int8.onnx.

    The caller is within `replacing_own` for both.
    """
    fp32, int8 = out / FP32_FILE, out / INT8_FILE
    images = TrialImages.of(data, model.card) if data and (settings.int8 or settings.qat) else None
    origins = _Origins.read(out)
    _write_fp32(model, data, Form(settings.shape, settings.opset, raw), out, origins)
    if not (data and images):
        return Shipped(fp32, None, None)
    origin = digest(
        file_digest(fp32),
        [settings.qat, settings.qat_epochs, settings.max_drop],
        [item.fingerprint for item in (*images.calibration, *images.search)],
        tutor and settings.qat is not False and _tuition(tutor),
    )
    if origins.int8 != origin or not int8.exists():
        say("Quantising to int8.")
        content, record = Quantising(model, fp32, data, images).best(settings, tutor, out / WORKSHOP / origin)
        origins.update(out, int8=None)
        _write(int8, content)
        origins.update(out, int8=origin, quantisation=record)
    clear_workshop(out)
    return Shipped(fp32, int8, origins.quantisation)


def _write_fp32(model: Model, data: Catalog | None, form: Form, out: Path, origins: _Origins) -> None:
    fp32, int8 = out / FP32_FILE, out / INT8_FILE
    origin = digest(weights_fingerprint(model), form, data is None, version("visdistill"))
    # The user's own network can change while its weights stay.
    if origins.fp32 == origin and fp32.exists() and not model.card.architecture.startswith((PASSED, "py:")):
        say(f"{fp32} is up to date.")
        return
    say("Exporting to ONNX.")
    content = to_onnx(model, _examples(model, data), form).SerializeToString()
    if int8.exists() and not (fp32.exists() and fp32.read_bytes() == content):
        say(f"Removing {int8}, which was made from an earlier {FP32_FILE}.")
        int8.unlink()
    origins.update(out, fp32=None)
    _write(fp32, content)
    origins.update(out, fp32=origin)


def _examples(model: Model, data: Catalog | None) -> list[Tensor]:
    card = model.card
    if data is None:
        noise = torch.randn(1, len(card.bands), *card.input_size, generator=torch.Generator().manual_seed(0))
        return [noise * model.std.cpu() + model.mean.cpu()]
    items = data.splits["val"] or data.splits["train"] or data.splits["test"]
    return [TASKS[card.task].example(item, card) for item in spread(items, _COMPARED_IMAGES)]


def _tuition(tutor: Tutor) -> str:
    job, teacher = tutor
    settings = job.settings.model_dump(mode="json", include={"epochs", "batch_size", "size", "seed"})
    return digest(weights_fingerprint(teacher), job.inputs, settings)


def _write(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)
