import pytest
import torch
from helpers import (
    CLASS_METHODS,
    assert_close,
    plain_plan,
    quick_run,
    random_examples,
    tiny_model,
    weights,
    write_class_folders,
)
from test_executors import CASES, SMALL

from fedmeadow.common.notices import UNSENT
from fedmeadow.common.training.loop import train

pytestmark = pytest.mark.gpu
EVERY_METHOD = [
    pytest.param(name, marks=() if name in ("ditto", "fedloge", "lda") else pytest.mark.exhaustive)
    for name in CLASS_METHODS
]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_step_follows_the_cpu(precision):
    on_cpu, on_gpu = tiny_model("convnet"), tiny_model("convnet", device="cuda")
    train(on_cpu, random_examples(64), plain_plan(lr=0.01))
    train(on_gpu, random_examples(64, device="cuda"), plain_plan(lr=0.01, precision=precision))
    assert_close(on_gpu.arrays(), on_cpu.arrays(), atol=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_graphs_recorded_for_one_client_train_the_next_as_plain_steps_do(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    plain, recorded = (tiny_model("convnet", device="cuda") for _ in range(2))
    start, recordings = plain.arrays(), set()
    for client, count in enumerate([70, 45, 70]):
        examples = random_examples(count, seed=client, device="cuda")
        losses = []
        for model in (plain, recorded):
            settings = {"batch_size": 16, "epochs": 2, "momentum": 0.9, "clip": 1.0}
            settings["lr"] = 0.01 / (client + 1)
            plan = plain_plan(**settings, precision=precision, cuda_graphs=model is recorded)
            plan.offset = torch.tensor([0.0, client, -client], device="cuda")
            losses.append(float(train(model.adopt(start), examples, plan).loss))
        assert_close(recorded.arrays(), plain.arrays(), atol=1e-5)
        assert losses[1] == pytest.approx(losses[0], rel=1e-5)
        recordings.add(recorded.recording)
    [recording] = recordings
    assert recording.replays == 2 * (5 + 3 + 5) - 3  # all but the first batch of each size


@pytest.mark.parametrize("fast", [{"train.cuda-graphs": "auto"}, {"train.batch-clients": 4}])
@pytest.mark.parametrize("method", CASES)
@pytest.mark.sampled
def test_the_fast_executors_run_and_give_the_eager_model(tmp_path, monkeypatch, method, fast):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    replays, events, replay = [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    changes = SMALL | CASES[method] | {"method": method, "train.device": "cuda"}
    quick_run(tmp_path / "eager", changes)
    quick_run(tmp_path / "fast", changes | fast, report=events.append)
    assert bool(replays) == ("train.cuda-graphs" in fast)
    assert not [event for event in events if ", since" in event.get("text", "")]
    assert_close(weights(tmp_path / "fast"), weights(tmp_path / "eager"), atol=1e-3)


def test_auto_leaves_a_step_that_reads_values_back_eager():
    model = tiny_model("convnet", device="cuda")
    features = model.features
    model.features = lambda images: features(images) * (images.float().mean().item() > 0)
    train(model, random_examples(64, device="cuda"), plain_plan(batch_size=16, cuda_graphs="auto"))
    assert (model.recording.replays, "reads a value back" in UNSENT.take()[0]) == (0, True)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_every_method_runs_on_a_gpu(tmp_path, method, graphs):
    changes = {"method": method, "model.name": "convnet", "data.limit": 200, "rounds": 2}
    changes |= {"train.device": "cuda", "train.precision": "auto", "train.cuda-graphs": graphs}
    if method == "fedmd":
        changes["distill.proxy"] = write_class_folders(tmp_path / "proxy", {"any": 9})
    summary = quick_run(tmp_path / "run", changes)
    assert summary["personal_accuracy"] is not None
    assert not [note for note in summary["notes"] if "clients answered" in note]


@pytest.mark.processes
def test_ray_workers_share_the_gpu(tmp_path):
    events = []
    summary = quick_run(tmp_path, {"train.device": "auto"}, engine="ray", report=events.append)
    assert events[0]["device"] == "cuda"
    assert summary["accuracy"] > 0.3
