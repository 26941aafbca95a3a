"""The learned bridge from a student's channels to a teacher's."""

import torch
from torch import Tensor, nn

from visdistill.distillation.layers.pairing import Pair


class Adapter(nn.Module):
    """A 1×1 convolution for B×C×H×W maps; a linear layer on the last axis for anything else."""

    def __init__(self, pair: Pair) -> None:
        super().__init__()
        ours, theirs = pair.student.shape, pair.teacher.shape
        is_map = pair.student.is_map
        self.project = nn.Conv2d(ours[0], theirs[0], 1) if is_map else nn.Linear(ours[-1], theirs[-1])

    def forward(self, features: Tensor) -> Tensor:
        # A wrapper's own autocast leaves half-precision features outside of any autocast.
        if not torch.is_autocast_enabled(features.device.type):
            features = features.to(self.project.weight.dtype)
        return self.project(features)


def widths_differ(pair: Pair) -> bool:
    axis = 0 if pair.student.is_map else -1
    return pair.student.shape[axis] != pair.teacher.shape[axis]
