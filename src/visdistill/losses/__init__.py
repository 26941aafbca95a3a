"""Distillation losses: functions of tensors, student first, that return a scalar.

Every loss computes in at least fp32 with autocast off, gives the teacher no gradient, and returns 0 when
there is nothing to average. A student map of another size is resized to the teacher's. Negative labels are
ignored, and so is `ignore_index`, which defaults to 255 unless that is one of the classes.
"""

from visdistill.losses.adversarial import critic_hinge, gradient_penalty, holistic, holistic_student
from visdistill.losses.attention import sinkhorn, sinkhorn_attention, sinkhorn_scores
from visdistill.losses.class_sets import find_groups, grouped_kd, map_classes, mapped_kd
from visdistill.losses.correlations import dist, nir, pkd
from visdistill.losses.critic import Critic
from visdistill.losses.edges import edge_band, edge_kd
from visdistill.losses.features import at, attention_map, hint, l2_ssim, multi_hint
from visdistill.losses.focal import FGD, FGD_PRESETS, ContextBlock, fgd
from visdistill.losses.generative import MGDGenerator, mgd
from visdistill.losses.logits import (
    binary_kd,
    dkd,
    kd,
    kd_total,
    logit_std,
    mixup_kd,
    roi_kd,
    standardize_logits,
)
from visdistill.losses.pixels import CSN_PRESETS, csn_kl, cwd, pixel_kd, seg_ce
from visdistill.losses.precision import full_precision
from visdistill.losses.relations import gram, orthogonality, pairwise, spectral, spectral_clusters

__all__ = [
    "CSN_PRESETS",
    "FGD",
    "FGD_PRESETS",
    "ContextBlock",
    "Critic",
    "MGDGenerator",
    "at",
    "attention_map",
    "binary_kd",
    "critic_hinge",
    "csn_kl",
    "cwd",
    "dist",
    "dkd",
    "edge_band",
    "edge_kd",
    "fgd",
    "find_groups",
    "full_precision",
    "gradient_penalty",
    "gram",
    "grouped_kd",
    "hint",
    "holistic",
    "holistic_student",
    "kd",
    "kd_total",
    "l2_ssim",
    "logit_std",
    "map_classes",
    "mapped_kd",
    "mgd",
    "mixup_kd",
    "multi_hint",
    "nir",
    "orthogonality",
    "pairwise",
    "pixel_kd",
    "pkd",
    "roi_kd",
    "seg_ce",
    "sinkhorn",
    "sinkhorn_attention",
    "sinkhorn_scores",
    "spectral",
    "spectral_clusters",
    "standardize_logits",
]
