import pytest
import torch
from helpers import assert_close, plain_plan, quick_run, random_examples, tiny_model

from fedmeadow.common.training import train
from fedmeadow.strategies.registry import METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_step_follows_the_cpu(precision):
    on_cpu, on_gpu = tiny_model("convnet"), tiny_model("convnet", device="cuda")
    train(on_cpu, random_examples(64), plain_plan(lr=0.01))
    train(on_gpu, random_examples(64, device="cuda"), plain_plan(lr=0.01, precision=precision))
    assert_close(on_gpu.arrays(), on_cpu.arrays(), atol=1e-2)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_on_a_gpu(tmp_path, method):
    changes = {"method": method, "train.device": "cuda", "train.precision": "auto"}
    assert quick_run(tmp_path, changes)["status"] == "completed"


@pytest.mark.processes
def test_ray_workers_share_the_gpu(tmp_path):
    events = []
    summary = quick_run(tmp_path, {"train.device": "auto"}, engine="ray", report=events.append)
    assert events[0]["device"] == "cuda"
    assert summary["accuracy"] > 0.3
