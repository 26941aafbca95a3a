"""Distillation in any training loop: `Distiller` and the terms that it sums."""

from visdistill.distill.balancing import LossAware
from visdistill.distill.distiller import Distiller, Step
from visdistill.distill.schedules import Schedule
from visdistill.distill.terms import build_term
from visdistill.distill.terms.band import NIR
from visdistill.distill.terms.base import Context, Setup, Term
from visdistill.distill.terms.custom import Custom
from visdistill.distill.terms.detection import BoxKD, RoIKD
from visdistill.distill.terms.detection_focal import FGD
from visdistill.distill.terms.detection_head import HeadKD
from visdistill.distill.terms.features import CSNKL, CWD, L2SSIM, MGD, PKD, Hint, MultiHint
from visdistill.distill.terms.grouped import GroupedKD
from visdistill.distill.terms.holistic import Holistic
from visdistill.distill.terms.logits import DIST, DKD, KD, EdgeKD, LogitStd, MappedKD, PixelKD
from visdistill.distill.terms.relations import AT, Gram, Orthogonality, Pairwise, SinkhornAttention, Spectral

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
