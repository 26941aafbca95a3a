"""Adds a loss of your own to a segmenter's distillation, with a schedule and a health check.

In a recipe the same term is `{loss: py:custom_loss:cosine_gap, layers: decoder}`, run from this folder with
`--trust custom_loss:cosine_gap`.
"""

import torch
from torch.nn.functional import cosine_similarity
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large, lraspp_mobilenet_v3_large

from visdistill.distillation import Custom, Distiller, PixelKD, Schedule, health


def cosine_gap(student, teacher):
    """Both are B×C×H×W: the student has been adapted and resized to fit."""
    return 1 - cosine_similarity(student, teacher, dim=1).mean()


if __name__ == "__main__":
    # Stand-ins: load your trained teacher and your own batches here.
    torch.manual_seed(0)
    student = lraspp_mobilenet_v3_large(num_classes=5, weights_backbone=None)
    teacher = deeplabv3_mobilenet_v3_large(num_classes=5, weights_backbone=None)
    loader = [(torch.randn(2, 3, 64, 64), torch.randint(5, (2, 64, 64)))] * 4

    terms = [PixelKD(temperature=Schedule("step", start=4, end=2)), Custom(cosine_gap, "decoder", weight=2)]
    distiller = Distiller(student, teacher, terms, example=loader[0][0], total_steps=len(loader))
    optimizer = torch.optim.AdamW(distiller.parameters(), lr=1e-3)
    print(*distiller.describe(), *health.check(distiller, *loader[0]), sep="\n")

    for images, labels in loader:
        step = distiller(images, labels)
        optimizer.zero_grad()
        step.loss.backward()
        optimizer.step()
        distiller.advance()
        print({name: round(value.item(), 3) for name, value in step.terms.items()})
