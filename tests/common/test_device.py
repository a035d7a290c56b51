"""A GPU is tried before it is trusted."""

import pytest
import torch

from fedmeadow.common import device
from fedmeadow.common.errors import InputError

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
    [({"cuda": True, "mps": True}, "cuda"), ({"mps": True}, "mps"), ({}, "cpu")],
)
def test_auto_prefers_cuda_then_mps(gpus, working, expected):
    gpus(**working)
    assert device.pick_device("auto").type == device.pick_device(expected).type == expected


@pytest.mark.parametrize("name", ["cuda", "mps"])
def test_auto_tries_once_then_takes_the_cpu_and_says_why(gpus, name):
    tried = gpus(**{name: False})
    with pytest.warns(UserWarning, match=f"Using the CPU.*{name}.*{NO_KERNEL}$") as said:
        assert [device.pick_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert (tried, len(said)) == ([name], 1)


@pytest.mark.parametrize(
    ("working", "cause"), [({"cuda": False}, NO_KERNEL), ({}, "finds no such device")]
)
def test_a_named_device_is_refused_with_the_cause(gpus, working, cause):
    gpus(**working)
    with pytest.raises(InputError, match=f"train.device = 'cuda'.*{cause}"):
        device.pick_device("cuda")
