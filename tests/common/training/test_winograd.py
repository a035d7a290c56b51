"""Winograd's convolutions against PyTorch's own, in double precision."""

from contextlib import nullcontext

import pytest
import torch
from helpers import assert_close, plain_plan, random_examples, tiny_model
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.training.fast import winograd
from fedmeadow.common.training.fast.winograd import WinogradMode
from fedmeadow.common.training.loop import train
from fedmeadow.strategies.experiment import make_experiment


@pytest.fixture
def ways(monkeypatch):
    """The name of the way that each of Winograd's convolutions has taken."""
    taken = []
    choose = winograd._faster_way

    def noting(*arguments):
        way = choose(*arguments)
        if way:
            taken.append("strips" if way is winograd._in_strips else "tiles")
        return way

    monkeypatch.setattr(winograd, "_faster_way", noting)
    return taken


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    size=st.sampled_from([3, 5]),
    channels=st.sampled_from([32, 64]),
    sides=st.tuples(st.integers(11, 17), st.integers(11, 17)),
    padding=st.integers(0, 2),
    bias=st.booleans(),
    count=st.integers(8, 12),
)
@example(size=3, channels=64, sides=(16, 16), padding=1, bias=False, count=35)  # in three chunks
@example(size=5, channels=32, sides=(14, 14), padding=0, bias=True, count=13)
def test_values_and_gradients_are_those_of_a_convolution(
    size, channels, sides, padding, bias, count
):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 66, size, padding=padding, bias=bias)
    inputs = torch.randn(count, channels, *sides)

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
        ({}, 8, ["tiles"]),
        ({"kernel_size": 5, "padding": 0}, 14, ["strips"]),
        ({"padding_mode": "reflect"}, 8, ["tiles"]),
        ({}, 2, []),
        ({"out_channels": 8}, 8, []),
        ({"stride": 2}, 8, []),
        ({"dilation": 2}, 8, []),
        ({"groups": 2}, 8, []),
        ({"padding": (1, 0)}, 8, []),
        ({"padding": "same"}, 8, []),
        ({"kernel_size": (3, 5)}, 8, []),
    ],
)
def test_other_convolutions_are_left_alone(changes, side, taken, ways):
    usual = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    layer, inputs = nn.Conv2d(**usual | changes), torch.randn(40, 64, side, side)
    with WinogradMode():
        outputs = layer(inputs)
    assert ways == taken
    torch.testing.assert_close(outputs, layer(inputs), atol=1e-4, rtol=0)


def test_by_default_it_trains_the_same_model_but_for_rounding(ways):
    def trained(**settings):
        model = tiny_model("convnet", size=16)
        train(model, random_examples(64, size=16), plain_plan(batch_size=32, **settings))
        assert "_conv_forward" not in vars(model.backbone.conv3)
        return model.arrays()

    usual = trained(winograd=False)
    assert not ways
    assert_close(usual, trained(), atol=1e-4)
    assert ways == ["tiles"] * 2
    ways.clear()
    assert_close(usual, trained(winograd="tiles"), atol=1e-4)
    assert ways == ["tiles"] * 4  # in the narrow layer too


@pytest.mark.parametrize(
    ("version", "written", "meant"),
    [(2, None, False), (2, False, False), (2, True, "tiles"), (3, None, True), (3, False, False)],
)
def test_a_stored_experiment_keeps_the_convolutions_that_it_had(version, written, meant, tmp_path):
    file = tmp_path / "config.toml"
    train_table = "" if written is None else f"[train]\nwinograd = {str(written).lower()}\n"
    file.write_text(f"format = {version}\n{train_table}")
    assert make_experiment(read_tables(file, {})).train.winograd == meant


def gradient_penalty(layer, inputs):
    [slope] = torch.autograd.grad(layer(inputs).tanh().sum(), inputs, create_graph=True)
    return slope.square()


def tangent(layer, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(inputs, inputs.cos()))).tangent


def autocast(layer, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(inputs[:1].expand_as(inputs)).float()


def after_inference(layer, inputs):
    winograd._transforms.cache_clear()
    winograd._strip_transforms.cache_clear()
    with torch.inference_mode():
        layer(inputs)
    return layer(inputs)


def hooked(layer, inputs):
    with layer.register_full_backward_hook(lambda _layer, slopes, _: (2 * slopes[0],)):
        return layer(inputs)


ODD_USES = {
    "checkpoint": lambda layer, inputs: checkpoint(layer, inputs, use_reentrant=False),
    "reentrant checkpoint": lambda layer, inputs: checkpoint(layer, inputs, use_reentrant=True),
    "vmap": lambda layer, inputs: torch.vmap(layer)(inputs[None]),
    "grad": lambda layer, inputs: torch.func.grad(lambda x: layer(x).tanh().sum())(inputs),
    "one image": lambda layer, inputs: layer(inputs[0]),
    "used twice": lambda layer, inputs: layer(inputs).relu_() * layer(inputs.flip(2)).sigmoid(),
} | {use.__name__: use for use in (gradient_penalty, tangent, autocast, after_inference, hooked)}


@pytest.mark.parametrize("use", ODD_USES)
@pytest.mark.parametrize(("channels", "size", "side"), [(64, 3, 10), (32, 5, 14)])
def test_a_model_may_do_anything_with_its_convolutions(use, channels, size, side, ways):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 64, size)
    inputs = torch.randn(8, channels, side, side, requires_grad=True)
    found = []
    for mode in (WinogradMode(), nullcontext()):
        layer.weight.grad = inputs.grad = None
        with mode:
            layer(inputs)
            assert ways
            outputs = ODD_USES[use](layer, inputs)
        outputs.square().sum().backward()
        found.append([outputs, layer.weight.grad, inputs.grad])
    for ours, usual in zip(*found, strict=True):
        assert (ours - usual).norm() <= 1e-4 * usual.norm()


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_outputs_are_laid_out_as_pytorchs(layout, size, ways):
    layer = nn.Conv2d(64, 64, size, padding=size // 2).to(memory_format=layout)
    inputs = torch.randn(8, 64, 8, 8)
    with WinogradMode():
        outputs = layer(inputs)
    assert ways
    assert outputs.stride() == layer(inputs).stride()
