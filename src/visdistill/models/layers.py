"""Building blocks of our own networks."""

from torch import nn


def conv_norm(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def conv_norm_relu(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, leak: float = 0
) -> nn.Sequential:
    activation = nn.LeakyReLU(leak, inplace=True) if leak else nn.ReLU(inplace=True)
    return conv_norm(inputs, outputs, kernel, stride).append(activation)
