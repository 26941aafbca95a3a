"""Writing the files that go to a device."""

from pathlib import Path
from typing import Any, NamedTuple

from visdistill.commands.export import export_checked
from visdistill.commands.steps.job import Job
from visdistill.config.exporting import Exporting
from visdistill.data.catalog import Catalog
from visdistill.models.model import Model


class Shipped(NamedTuple):
    fp32: Path
    int8: Path | None
    quantisation: Any


def ship(
    model: Model,
    data: Catalog | None,
    out: Path,
    settings: Exporting,
    tutor: tuple[Job[Any], Model] | None = None,
) -> Shipped:
    return Shipped(export_checked(model, data, out), None, None)
