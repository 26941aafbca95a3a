"""Labels, and the supervised loss that serves when the user brings none."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from visdistill import losses
from visdistill.errors import UserError
from visdistill.losses.logits import cross_entropy as hard_ce
from visdistill.losses.supervised import soft_ce
from visdistill.structures import IGNORE, Signals, Targets

Criterion: TypeAlias = Callable[[Signals, Any], Tensor]


def normalised_labels(labels: Targets | None, ignore_index: int) -> tuple[Targets | None, Tensor | None]:
    """B×H×W masks with `IGNORE` on every ignored pixel, and which pixels are labelled.

    Other labels stay as they are: 255 is an ordinary class to a classifier.
    """
    if not isinstance(labels, Tensor) or labels.ndim != 3 or labels.is_floating_point():
        return labels, None
    labels = labels.long()
    labelled = (labels >= 0) & (labels != ignore_index)
    return labels.where(labelled, IGNORE), labelled


def cross_entropy(signals: Signals, labels: Targets) -> Tensor:
    logits = signals.get("logits")
    if logits is not None and isinstance(labels, Tensor):
        if (logits.ndim, labels.ndim) == (4, 3):
            return losses.seg_ce(logits, labels=labels, aux_logits=signals.get("aux"), ignore_index=IGNORE)
        if logits.shape == labels.shape and logits.ndim == 2:
            return soft_ce(logits, labels)
        if (logits.ndim, labels.ndim) == (2, 1):
            return losses.full_precision(hard_ce)(logits, labels, IGNORE)
    found = "no logits" if logits is None else f"logits {tuple(logits.shape)}"
    given = tuple(labels.shape) if isinstance(labels, Tensor) else "that are boxes"
    raise UserError(
        f"Cross-entropy does not fit a student with {found} and labels {given}. "
        "Pass `criterion=`, a function of the student's signals and the labels."
    )
