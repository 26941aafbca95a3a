"""Choosing the best student that fits a device's budgets, before any training."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from visdistill.commands.steps.budgets import misses
from visdistill.config.budgets import DeviceBudgets
from visdistill.config.settings import RunSettings
from visdistill.console import say
from visdistill.deploy.costs import file_costs, time_models
from visdistill.deploy.export import Form, to_onnx
from visdistill.deploy.onnx_model import OnnxModel
from visdistill.errors import UserError
from visdistill.models.model import Model
from visdistill.reporting.bill import check
from visdistill.reporting.records import BudgetRecord, ModelRecord

_HOPELESS = 2
"""A candidate is not exported if it is expected to take this many times the latency budget."""


def choose_student(
    candidates: list[str], make: Callable[[str], Model], example: Tensor, settings: RunSettings
) -> str:
    """The first candidate whose fp32 ONNX file fits: int8 may not keep its accuracy, so nothing rests on it.

    `example` is a real 1×C×H×W image, as the bill will time it.
    """
    limits = settings.model_dump(include=set(DeviceBudgets.model_fields), exclude_none=True)
    missed: dict[str, list[BudgetRecord]] = {}
    to_time: dict[str, Model] = {}
    for name in candidates:
        model = make(name).cpu().eval()
        counted = _check({"params": model.parameter_count}, {"max_params": settings.max_params})
        if misses(counted):
            missed[name] = counted
        elif limits.keys() <= {"max_params"}:
            return _chosen(name)
        else:
            to_time[name] = model

    guide: dict[str, float] = {}
    while to_time:
        name = next(iter(to_time))
        say(f"Timing {name} against the budgets.")
        costs = _as_file(to_time[name], example, Form(settings.shape, settings.opset))
        missed[name] = _check(costs, limits)
        if not misses(missed[name]):
            return _chosen(name)
        say(f"{name} does not fit: {misses(missed[name])}.")
        if settings.max_latency_ms and len(to_time) > 2:
            # An export takes many seconds, and PyTorch's own times tell which are worth one.
            guide = guide or _pytorch_ms(to_time, example)
            longest = _HOPELESS * settings.max_latency_ms * guide[name] / costs["latency_ms"]
            longest = max(longest, min(guide[other] for other in to_time))
            to_time = {other: model for other, model in to_time.items() if guide[other] <= longest}
        to_time.pop(name, None)

    # Of one that was never timed, too little is known to call it near.
    nearest = min(missed, key=lambda name: (-len(missed[name]), _excess(missed[name])))
    raise UserError(
        f"No student fits the budgets. The nearest is {nearest}: {misses(missed[nearest])}. "
        "Raise the budget, lower --size or --max-side, or name a --student."
    )


def _chosen(name: str) -> str:
    say(f"{name} is the best student that fits the budgets.")
    return name


def _check(costs: dict[str, float], limits: dict[str, float | None]) -> list[BudgetRecord]:
    return check(ModelRecord.model_validate({"score": 0, **costs}), limits)


def _excess(budgets: list[BudgetRecord]) -> float:
    return max((budget.value or 0) / budget.limit for budget in budgets)


def _pytorch_ms(models: dict[str, Model], example: Tensor) -> dict[str, float]:
    timings = time_models(list(models.values()), example)
    return {name: timing["latency_ms"] for name, timing in zip(models, timings, strict=True)}


def _as_file(model: Model, example: Tensor, form: Form) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        file.write_bytes(to_onnx(model, [example], form).SerializeToString())
        [costs] = file_costs([file], OnnxModel(file, model.incoming_bands).fitted(example))
    return costs | {"params": model.parameter_count}
