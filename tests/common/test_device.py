"""A GPU is tried before it is trusted."""

import pytest
import torch
from helpers import random_examples, tiny_model
from torch import nn

from fedmeadow.common import device
from fedmeadow.common.config.settings import Experiment, Train
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.launch.resources import size_workers

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def gpus(monkeypatch):
    """Pretends that there are these GPUs, and returns the list of those that were tried."""
    ones, tried = torch.ones, []

    def install(**working):
        def pretend(*shape, device):
            tried.append(device)
            if not working[device]:
                raise RuntimeError(f"{NO_KERNEL}\nFor debugging, consider CUDA_LAUNCH_BLOCKING=1")
            return ones(*shape)

        monkeypatch.setattr(torch, "ones", pretend)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in working)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in working)
        return tried

    device._or_cpu.cache_clear()
    yield install
    device._or_cpu.cache_clear()


@pytest.mark.parametrize(
    ("working", "expected"),
    [({"cuda": True, "mps": True}, "cuda"), ({"mps": True}, "cpu"), ({}, "cpu")],
)
def test_auto_takes_cuda_and_never_mps(gpus, working, expected):
    gpus(**working)
    assert device.pick_device("auto").type == device.pick_device(expected).type == expected


def test_mps_serves_when_it_is_named(gpus):
    gpus(mps=True)
    assert device.pick_device("mps").type == "mps"


def test_mps_gets_no_more_workers_than_a_card():
    experiment = Experiment(train=Train(device="mps"))
    assert size_workers(experiment, cores=8, gpus=0, wanted=None).workers == 2
    assert size_workers(experiment, cores=8, gpus=0, wanted=4).workers == 4


@pytest.mark.parametrize("channels", [1, 3])
def test_batch_norm_on_mps_never_gets_channels_last(channels, monkeypatch):
    monkeypatch.setattr(Classifier, "to", lambda model, _device: model)
    model = tiny_model("resnet8", size=16, channels=channels, device="mps")
    layouts = []
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, x: layouts.append(x[0].is_contiguous()))
    model(random_examples(2, size=16, channels=channels).inputs)
    assert set(layouts) == {True}


class Textbook(nn.Module):
    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, 4, 3)
        self.out = nn.Linear(4 * 6 * 6, num_classes)

    def forward(self, images):
        return self.out(self.conv(images).view(len(images), -1))


def test_a_users_model_may_view_the_features_of_grey_images():
    model = tiny_model(f"{__name__}:Textbook")
    assert model(random_examples(2).inputs).shape == (2, 3)


def test_auto_tries_once_then_takes_the_cpu_and_says_why(gpus):
    tried = gpus(cuda=False)
    with pytest.warns(UserWarning, match=f"Using the CPU.*cuda.*{NO_KERNEL}$") as said:
        assert [device.pick_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert (tried, len(said)) == (["cuda"], 1)


@pytest.mark.parametrize(
    ("working", "cause"), [({"cuda": False}, NO_KERNEL), ({}, "finds no such device")]
)
def test_a_named_device_is_refused_with_the_cause(gpus, working, cause):
    gpus(**working)
    with pytest.raises(InputError, match=f"train.device = 'cuda'.*{cause}"):
        device.pick_device("cuda")
