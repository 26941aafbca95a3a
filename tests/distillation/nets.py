"""Tiny networks and batches for the distiller's tests."""

import torch
from torch import nn

from visdistill.structures import Wrapper

CLASSES = 5


def block(inputs, outputs, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


class Net(nn.Module):
    """Three stages, then a segmenter's or a classifier's head."""

    def __init__(self, width, classes=CLASSES, dense=True):
        super().__init__()
        self.encoder = nn.Sequential(block(4, width, 2), block(width, width, 2), block(width, 2 * width, 2))
        self.decoder = nn.Sequential(nn.Upsample(scale_factor=2), block(2 * width, width, 1), nn.Dropout(0.1))
        self.classifier = nn.Conv2d(width, classes, 1)
        self.unused = nn.ReLU()
        self.dense = dense

    def forward(self, images):
        logits = self.classifier(self.decoder(self.encoder(images)))
        return logits if self.dense else logits.mean(dim=(2, 3))


class Wrapped(Wrapper):
    """Preprocesses, runs under its own autocast, and offers a pyramid from level `first` on."""

    def __init__(self, width, first=0):
        super().__init__()
        self.net, self.first = Net(width), first

    def signals(self, images):
        with torch.autocast("cpu", torch.bfloat16):
            features, levels = images / 2, []
            for stage in self.net.encoder:
                features = stage(features)
                levels.append(features)
            logits = self.net.classifier(self.net.decoder(features))
        return {"logits": logits.float()} | {
            f"pyramid.{n}": level for n, level in enumerate(levels[self.first :])
        }


def pair(dense=True, seed=0, teacher_classes=CLASSES):
    torch.manual_seed(seed)
    return Net(4, dense=dense), Net(6, teacher_classes, dense=dense)


def batch(dense=True, seed=1, rows=3, size=(32, 48)):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(rows, 4, *size, generator=generator)
    if not dense:
        return images, torch.randint(CLASSES, (rows,), generator=generator)
    labels = torch.randint(CLASSES, (rows, size[0] // 8, size[1] // 8), generator=generator)
    labels = labels.repeat_interleave(8, 1).repeat_interleave(8, 2)
    labels[:, :4] = 255
    return images, labels


def train(distiller, optimizer, steps, dense=True):
    for number in steps:
        torch.manual_seed(number)
        step = distiller(*batch(dense, seed=number))
        optimizer.zero_grad()
        step.loss.backward()
        optimizer.step()
        distiller.advance()
    return step


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items() if torch.is_tensor(value)}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def hooks(*models):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for model in models for m in model.modules())
