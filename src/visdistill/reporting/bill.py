"""Which file to ship, and whether it keeps to the budgets. Both follow from the measured figures alone."""

from collections.abc import Mapping
from typing import Any

from visdistill.reporting import wording
from visdistill.reporting.records import BudgetRecord, ModelRecord, Results, ShipRecord

Limits = Mapping[Any, float | None]
"""By the name of the budget's setting."""

_ROUNDING = 1e-9


def settle(results: Results, files: Mapping[str, str], limits: Limits) -> None:
    """Fills in `ship` and `budgets`. `files` are the paths of the roles `onnx` and `int8`."""
    shipped = None
    if "onnx" in files:
        role, reason = _choose(results, limits) if "int8" in files else ("onnx", "int8 was not asked for.")
        results.ship = ShipRecord.model_validate({"role": role, "file": files[role], "reason": reason})
        shipped = results.models[role]
    results.budgets = check(shipped, limits, results.models.get("teacher"))
    if (search := results.quantisation) and search.explicit_budget:
        drop = max(drops(results).values())
        results.budgets.append(_budget("max_drop", search.budget, drop))


def check(
    model: ModelRecord | None, limits: Limits, teacher: ModelRecord | None = None
) -> list[BudgetRecord]:
    values = {
        "max_params": model and model.params,
        "max_latency_ms": model and model.latency_ms,
        "max_memory_mb": None if model is None or model.memory_bytes is None else model.memory_bytes / 1e6,
        "max_gap": teacher.score - model.score if model and teacher else None,
    }
    return [_budget(name, limit, values[name]) for name, limit in limits.items() if limit is not None]


def drops(results: Results) -> dict[str, float]:
    """The points that int8 loses against fp32, by where that was measured."""
    found = {}
    if search := results.quantisation:
        found[f"the search's {search.search_images:,} {search.search_split} images"] = search.search_drop
    if {"onnx", "int8"} <= results.models.keys():
        found[f"the {results.split} split"] = results.models["onnx"].score - results.models["int8"].score
    return found


def conditions(results: Results) -> str:
    if (latency := results.latency) is None:
        return ""
    places = f"PyTorch on {latency.device}" + (", onnxruntime on cpu" if "onnx" in results.models else "")
    processor = f" ({latency.processor})" if latency.processor else ""
    return (
        f"Latency: {places}{processor}, {latency.threads} thread{'s' * (latency.threads != 1)}, "
        f"one {'×'.join(map(str, latency.input_size))} image at a time."
    )


def quantisation(results: Results) -> str:
    if (search := results.quantisation) is None:
        return ""
    method = "quantisation-aware training" if search.method == "qat" else "calibration"
    changes = " and by ".join(
        f"{wording.signed(-drop, 2)} on {where}" for where, drop in drops(results).items()
    )
    simulated = (
        "" if search.simulated_score is None else f" Simulated, it scored {search.simulated_score:.1f}."
    )
    return (
        f"int8 by {method}, with {len(search.float_layers)} of {search.layers} layers left in float, "
        f"changes the score by {changes}; it may lose {search.budget:g}.{simulated}"
    )


def shipment(results: Results) -> str:
    if (ship := results.ship) is None:
        return ""
    holds = f" (the {results.exported})" if results.exported else ""
    missed = [
        wording.flag(budget.name)
        for budget in results.budgets
        if not budget.passed and budget.name != "max_drop"
    ]
    opening = f"No usable file meets {' and '.join(missed)}. The best is" if missed else "Ship"
    return f"{opening} {ship.file}{holds}. {ship.reason}"


def _budget(name: Any, limit: float, value: Any) -> BudgetRecord:
    return BudgetRecord(name=name, limit=limit, value=value, passed=_within(value, limit))


def _within(value: float | None, limit: float) -> bool:
    return value is not None and value <= limit + _ROUNDING


def _choose(results: Results, limits: Limits) -> tuple[str, str]:
    fp32, int8, teacher = results.models["onnx"], results.models["int8"], results.models.get("teacher")
    assert results.quantisation
    budget = results.quantisation.budget
    for where, drop in drops(results).items():
        if not _within(drop, budget):
            return (
                "onnx",
                f"The int8 file loses {drop:.2f} points on {where}, beyond its budget of {budget:g}.",
            )
    fp32_misses, int8_misses = (
        {wording.flag(each.name) for each in check(model, limits, teacher) if not each.passed}
        for model in (fp32, int8)
    )
    if len(int8_misses) > len(fp32_misses):
        return "onnx", f"The int8 file misses {' and '.join(sorted(int8_misses - fp32_misses))}."
    kept = f"It stays within {budget:g} points of fp32"
    if len(fp32_misses) > len(int8_misses):
        return "int8", f"{kept}, and only it meets {' and '.join(sorted(fp32_misses - int8_misses))}."
    assert fp32.latency_ms and int8.latency_ms and fp32.bytes and int8.bytes
    if int8.latency_ms > fp32.latency_ms:
        times = " against ".join(wording.milliseconds(model.latency_ms) for model in (int8, fp32))
        return "onnx", f"The int8 file keeps its accuracy, but is slower on this processor: {times}."
    speed, size = fp32.latency_ms / int8.latency_ms, int8.bytes / fp32.bytes
    return "int8", f"{kept}, is {speed:.2f} times as fast and has {size:.0%} of its size."
