"""Per-class counts as percentages."""

from collections.abc import Sequence

from torch import Tensor


def percent_by_class(classes: Sequence[str], parts: Tensor, wholes: Tensor) -> dict[str, float | None]:
    """K counts as percentages of K others, by class name. `None` where the whole is 0."""
    return {
        name: 100 * part / whole if whole else None
        for name, part, whole in zip(classes, parts.tolist(), wholes.tolist(), strict=True)
    }
