"""Terms by the names that recipes use."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from inspect import signature
from typing import Any

from visdistill.distillation.settings import from_keys
from visdistill.distillation.terms.band import NIR
from visdistill.distillation.terms.base import Term
from visdistill.distillation.terms.custom import Custom
from visdistill.distillation.terms.detection import BoxKD, RoIKD
from visdistill.distillation.terms.detection_focal import FGD
from visdistill.distillation.terms.detection_head import HeadKD
from visdistill.distillation.terms.features import CSNKL, CWD, L2SSIM, MGD, PKD, Hint, MultiHint
from visdistill.distillation.terms.grouped import GroupedKD
from visdistill.distillation.terms.holistic import Holistic
from visdistill.distillation.terms.logits import DIST, DKD, KD, EdgeKD, LogitStd, MappedKD, PixelKD
from visdistill.distillation.terms.relations import (
    AT,
    Gram,
    Orthogonality,
    Pairwise,
    SinkhornAttention,
    Spectral,
)
from visdistill.errors import UserError, suggest
from visdistill.user_code import import_function

TERMS: dict[str, type[Term]] = {
    "kd": KD,
    "dkd": DKD,
    "dist": DIST,
    "logit_std": LogitStd,
    "grouped_kd": GroupedKD,
    "mapped_kd": MappedKD,
    "pixel_kd": PixelKD,
    "edge_kd": EdgeKD,
    "cwd": CWD,
    "hint": Hint,
    "multi_hint": MultiHint,
    "at": AT,
    "gram": Gram,
    "orthogonality": Orthogonality,
    "l2_ssim": L2SSIM,
    "pkd": PKD,
    "mgd": MGD,
    "pairwise": Pairwise,
    "holistic": Holistic,
    "csn_kl": CSNKL,
    "sinkhorn_attention": SinkhornAttention,
    "nir": NIR,
    "spectral": Spectral,
    "head_kd": HeadKD,
    "roi_kd": RoIKD,
    "box_kd": BoxKD,
    "fgd": FGD,
}


def build_term(spec: Mapping[str, Any], trust: Sequence[str] = ()) -> Term:
    """A term from one entry of a recipe, such as `{loss: hint, weight: 2, layers: [middle, last]}`.

    `loss: py:module:function` is imported only if `trust` holds `module:function`.
    """
    if not isinstance(spec, Mapping) or not isinstance(spec.get("loss"), str):
        raise UserError(f"The term {spec!r} names no loss. Write it like {{loss: kd, weight: 1}}.")
    keys = dict(spec)
    loss = keys.pop("loss")
    if loss.startswith("py:"):
        return _users_term(loss.removeprefix("py:"), keys, trust)
    if loss not in TERMS:
        raise UserError(f"There is no loss {loss!r}. {suggest(loss, TERMS)}")
    return from_keys(TERMS[loss], keys, f"The loss {loss!r}")


def _users_term(target: str, keys: dict[str, Any], trust: Sequence[str]) -> Term:
    if target not in {name.removeprefix("py:") for name in trust}:
        raise UserError(f"The recipe would run the code {target!r}. If you trust it, add --trust {target}")
    found = import_function(f"py:{target}")
    owner = f"The loss py:{target}"
    if isinstance(found, type) and issubclass(found, Term):
        return from_keys(found, keys, owner)
    ours = [field.name for field in fields(Custom) if field.name not in ("function", "options")]
    known = [*ours, *list(signature(found).parameters)[2:]]
    for key in keys:
        if key not in known:
            raise UserError(f"{owner} has no setting {key!r}. {suggest(str(key), known)}")
    options = {key: keys.pop(key) for key in list(keys) if key not in ours}
    return Custom(found, options=options, **keys)
