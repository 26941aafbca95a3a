import copy

import pytest
import torch
from torch import nn

from visdistill.models.convolutions import quick_gradients
from visdistill.models.packing import pack_weights

LAYERS = {
    "dilated": {"kernel_size": 3, "padding": 2, "dilation": 2},
    "wider than the map": {"kernel_size": 3, "padding": 8, "dilation": 8, "bias": False},
    "uneven": {"kernel_size": (3, 5), "padding": (3, 4), "dilation": (3, 2)},
    "dilated depthwise": {"kernel_size": 5, "padding": (4, 6), "dilation": (2, 3), "groups": 8},
    "strided depthwise": {"kernel_size": 3, "padding": 1, "stride": 2, "groups": 8},
    "grouped": {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 2},
    "shrinking": {"kernel_size": 3, "dilation": 2},
    "reflected": {"kernel_size": 3, "padding": 2, "dilation": 2, "padding_mode": "reflect"},
    "same": {"kernel_size": 3, "padding": "same", "dilation": 2},
}


def layer_and_maps(name):
    torch.manual_seed(0)
    return nn.Conv2d(8, 8, **LAYERS[name]), torch.randn(3, 8, 7, 11).to(memory_format=torch.channels_last)


def gradients(layer, maps, half):
    maps = maps.clone().requires_grad_()
    with torch.autocast("cpu", enabled=half):
        output = layer(maps).float()
    return output, *torch.autograd.grad(output.sin().sum(), [maps, *layer.parameters()])


def assert_near(found, expected, half):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= (3e-2 if half else 1e-4) * expected.norm()


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_the_quick_gradients_are_the_usual_ones(name, half):
    layer, maps = layer_and_maps(name)
    with quick_gradients(layer):
        found = gradients(layer, maps, half)
    for ours, expected in zip(found, gradients(layer, maps, half=False), strict=True):
        assert_near(ours, expected, half)


def test_the_quick_route_is_taken_only_within_the_block():
    layer, maps = layer_and_maps("dilated")
    usual = type(layer(maps).grad_fn)
    with quick_gradients(layer):
        assert type(layer(maps).grad_fn) is not usual
    assert type(layer(maps).grad_fn) is usual


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_packed_weights_give_the_same_at_any_size_and_in_a_copy(name, half):
    layer, maps = layer_and_maps(name)
    packed = copy.deepcopy(layer)
    pack_weights(packed)
    for images in (maps, maps[:1].repeat(1, 1, 5, 4).contiguous(), maps[0]):
        with torch.autocast("cpu", enabled=half):
            answers = packed(images), copy.deepcopy(packed)(images)
        for answer in answers:
            assert_near(answer.float(), layer(images), half)
