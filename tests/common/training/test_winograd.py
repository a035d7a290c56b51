"""Winograd's convolutions against PyTorch's own, in double precision."""

import pytest
import torch
from helpers import assert_close, plain_plan, random_examples, tiny_model
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from fedmeadow.common.training.fast.winograd import WinogradMode
from fedmeadow.common.training.loop import train


def is_winograds(outputs):
    steps = outputs.grad_fn, outputs.grad_fn.next_functions[0][0]  # it may have been copied since
    return any(type(step).__name__ == "_ConvolutionBackward" for step in steps)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    size=st.sampled_from([3, 5]),
    sides=st.tuples(st.integers(11, 17), st.integers(11, 17)),
    padding=st.integers(0, 2),
    bias=st.booleans(),
    count=st.integers(8, 12),
)
@example(size=3, sides=(16, 16), padding=1, bias=False, count=35)  # in three chunks
@example(size=5, sides=(14, 14), padding=0, bias=True, count=13)
def test_values_and_gradients_are_those_of_a_convolution(size, sides, padding, bias, count):
    torch.manual_seed(0)
    layer, inputs = (
        nn.Conv2d(32, 40, size, padding=padding, bias=bias),
        torch.randn(count, 32, *sides),
    )

    def results(outputs, inputs):
        weights = torch.linspace(-1, 2, outputs.numel()).sin().view(outputs.shape)
        loss = outputs.mul_(weights).sum()  # in place, as a ReLU often is
        return [outputs, *torch.autograd.grad(loss, [inputs, *layer.parameters()])]

    with WinogradMode():
        found = results(layer(inputs.requires_grad_()), inputs)
    inputs = inputs.detach().double().requires_grad_()
    for ours, exact in zip(found, results(layer.double()(inputs), inputs), strict=True):
        assert (ours - exact).norm() < 2e-5 * exact.norm()


@pytest.mark.parametrize(
    ("changes", "side", "taken"),
    [
        ({}, 8, True),
        ({"kernel_size": 5, "padding": 0}, 14, True),
        ({"padding_mode": "reflect"}, 8, True),
        ({}, 2, False),
        ({"out_channels": 8}, 8, False),
        ({"stride": 2}, 8, False),
        ({"dilation": 2}, 8, False),
        ({"groups": 2}, 8, False),
        ({"padding": (1, 0)}, 8, False),
        ({"padding": "same"}, 8, False),
        ({"kernel_size": (3, 5)}, 8, False),
    ],
)
def test_other_convolutions_are_left_alone(changes, side, taken):
    usual = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    layer, inputs = nn.Conv2d(**usual | changes), torch.randn(40, 64, side, side)
    with WinogradMode():
        outputs = layer(inputs)
    assert is_winograds(outputs) == taken
    torch.testing.assert_close(outputs, layer(inputs), atol=1e-4, rtol=0)


def test_the_setting_trains_the_same_model_but_for_rounding():
    def trained(**settings):
        model, used = tiny_model("convnet", size=16), []
        model.backbone.conv2.register_forward_hook(lambda *call: used.append(is_winograds(call[2])))
        train(model, random_examples(32, size=16), plain_plan(batch_size=16, **settings))
        return model.arrays(), used

    (usual, never), (ours, always) = trained(), trained(winograd=True)
    assert (never, always) == ([False] * 2, [True] * 2)
    assert_close(usual, ours, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_outputs_are_laid_out_as_pytorchs(layout):
    layer = nn.Conv2d(32, 32, 3, padding=1).to(memory_format=layout)
    inputs = torch.randn(8, 32, 8, 8)
    with WinogradMode():
        outputs = layer(inputs)
    assert outputs.stride() == layer(inputs).stride()
