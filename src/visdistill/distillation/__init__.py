"""Distillation in any training loop: `Distiller` and the terms that it sums."""

from visdistill.distillation.balancing import LossAware
from visdistill.distillation.distiller import Distiller, Step
from visdistill.distillation.schedules import Schedule
from visdistill.distillation.terms import build_term
from visdistill.distillation.terms.band import NIR
from visdistill.distillation.terms.base import Context, Setup, Term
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

__all__ = [
    "AT",
    "CSNKL",
    "CWD",
    "DIST",
    "DKD",
    "FGD",
    "KD",
    "L2SSIM",
    "MGD",
    "NIR",
    "PKD",
    "BoxKD",
    "Context",
    "Custom",
    "Distiller",
    "EdgeKD",
    "Gram",
    "GroupedKD",
    "HeadKD",
    "Hint",
    "Holistic",
    "LogitStd",
    "LossAware",
    "MappedKD",
    "MultiHint",
    "Orthogonality",
    "Pairwise",
    "PixelKD",
    "RoIKD",
    "Schedule",
    "Setup",
    "SinkhornAttention",
    "Spectral",
    "Step",
    "Term",
    "build_term",
]
