import random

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
from safetensors.numpy import load_file
from torch import nn

from fedmeadow.common.notices import UNSENT
from fedmeadow.common.training.fast.lane import Lane
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import MixedIn, WeightedLoss

SMALL = {"rounds": 2, "data.limit": 150, "train.batch-size": 16, "train.schedule": "cosine"}
SMALL |= {"train.weight-decay": 0.01, "train.clip": 1.0, "train.epochs": 2}
NARROW = {"model.name": "convnet", "model.widths": [0.25, 0.125], "distill.epochs": 0}
CASES = {
    "fedpw+ccvr": {"data.augment": "crop"},
    "fedloge": {},
    "fedprox+balanced-softmax": {},
    "moon": {},
    "scaffold": {},
    "feddyn+fedsam": {},
    "fedbn": {"model.name": "convnet"},
    "heterofl+fedfd": NARROW,
    "heterofl": NARROW | {"model.name": "cnn", "data.image-size": 16},  # with the scaler
    "class-weights": {"train.optimiser": "adamw"},
}
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_step_follows_the_cpu(precision):
    on_cpu, on_gpu = tiny_model("convnet"), tiny_model("convnet", device="cuda")
    train(on_cpu, random_examples(64), plain_plan(lr=0.01))
    train(on_gpu, random_examples(64, device="cuda"), plain_plan(lr=0.01, precision=precision))
    assert_close(on_gpu.arrays(), on_cpu.arrays(), atol=1e-2)


@pytest.fixture
def repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    UNSENT.take()


def with_layer(layer):
    """Return a model on the card whose features pass through one more layer."""
    model = tiny_model("convnet", device="cuda")
    model.backbone = nn.Sequential(model.backbone, layer)
    return model


@pytest.mark.parametrize("kind", ["sgd", "bf16", "adamw", "weights", "ascent", "mixed-in"])
def test_graphs_recorded_for_one_client_train_the_next_as_eager_steps_do(kind, repeatable):
    eager, recorded = (with_layer(nn.Dropout(0.3)) for _ in range(2))
    start = {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    settings = {"batch_size": 8, "epochs": 2, "momentum": 0.9, "clip": 1.0}
    settings |= {"bf16": {"precision": "bf16"}, "adamw": {"optimiser": "adamw"}}.get(kind, {})
    for client, count in enumerate([19, 11]):
        examples = random_examples(count, seed=client, device="cuda")
        losses = []
        for model in (eager, recorded):
            # A power of two, since a graph reads the rate in float32.
            plan = plain_plan(**settings, lr=2**-7 / (client + 1), cuda_graphs=model is recorded)
            plan.seed = client
            plan.offset = torch.tensor([0.0, client, -client], device="cuda")
            if kind == "weights":
                plan.criterion = WeightedLoss(plan.offset.exp())
            if kind == "ascent":
                plan.ascent = 0.05
            if kind == "mixed-in":
                others = random_examples(5, seed=7 + client, device="cuda")
                plan.mixed_in = MixedIn(others.inputs, others.labels, torch.ones(5), 2)
            model.load_state_dict(start)
            losses.append(float(train(model, examples, plan).loss))
        assert_close(recorded.arrays(), eager.arrays(), atol=1e-5)
        assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    [recording] = recorded.recordings
    assert recording.replays == 10 - 4  # but for two checks, and the first batch of each size


class Odd(nn.Module):
    """A layer that does something in Python, which a replay would not repeat."""

    def __init__(self, oddity):
        super().__init__()
        self.oddity = oddity
        self.calls = 0
        self.tally = torch.zeros(())
        self.seen = []

    def forward(self, features):
        match self.oddity:
            case "reads":
                return features * (features.sum().item() < float("inf"))
            case "draws":
                return features * (torch.rand(()).item() + 0.5)
            case "rolls":
                return features * (random.random() >= 0)
            case "counts":
                self.calls += 1
                return features * (1 + self.calls / 1000)
            case "counts in a tensor":
                return features * (1 + float(self.tally.add_(1)) / 1000)
            case "remembers":
                self.seen.append(None)
                return features * (3 if len(self.seen) == 4 else 1)
            case "synchronises" if torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()
        return features


@pytest.mark.parametrize(
    ("oddity", "cause"),
    [
        ("reads", "reads a value back"),
        ("draws", "random numbers on the CPU"),
        ("rolls", "random numbers on the CPU"),
        ("counts", "sets an attribute"),
        ("remembers", "a replay differed"),
        ("counts in a tensor", "sets an attribute"),
        ("synchronises", "recording failed"),
    ],
)
def test_a_step_that_cannot_be_replayed_goes_on_eagerly_and_says_why(oddity, cause, repeatable):
    # The capture is the fourth call, so only it sees what `remembers` does.
    eager = with_layer(nn.Sequential(nn.Dropout(), Odd("" if oddity == "remembers" else oddity)))
    fallen_back = with_layer(nn.Sequential(nn.Dropout(), Odd(oddity)))
    examples = random_examples(16, device="cuda")
    for _ in range(2):
        train(eager, examples, plain_plan(batch_size=4, lr=2**-7, cuda_graphs=False))
        train(fallen_back, examples, plain_plan(batch_size=4, lr=2**-7))
    [note] = UNSENT.take()
    assert cause in note
    assert_close(fallen_back.arrays(), eager.arrays(), atol=1e-5)
    torch.cuda.empty_cache()  # which fails if a capture was left open


def anneal(model, client):
    model.backbone[1].p = 0.1 + 0.4 * client


def hook_a_gradient(model, client):
    model.head.weight.register_hook(lambda gradient: gradient * (2 + client))


def leave_gradients(model, client):
    model.head.weight.grad = torch.ones_like(model.head.weight)


def hold_a_sparse_buffer(model, client):
    model.backbone.register_buffer("links", torch.eye(2).to_sparse(), persistent=False)


@pytest.mark.parametrize("change", [anneal, hook_a_gradient, leave_gradients, hold_a_sparse_buffer])
def test_a_method_may_change_the_model_between_clients(change, repeatable):
    eager, recorded = (with_layer(nn.Dropout()) for _ in range(2))
    # The second client begins with a batch of a new size, which is never a replay.
    for client, count in enumerate([16, 3, 8]):
        examples = random_examples(count, device="cuda")
        for model in (eager, recorded):
            change(model, min(client, 1))
            plan = plain_plan(batch_size=4, lr=2**-7, cuda_graphs=model is recorded)
            train(model, examples, plan)
    assert_close(recorded.arrays(), eager.arrays(), atol=1e-5)


def test_a_graph_outlives_the_workspace_of_its_stream(monkeypatch):
    calls = []
    clear = torch._C._cuda_clearCublasWorkspaces
    monkeypatch.setattr(
        torch._C, "_cuda_clearCublasWorkspaces", lambda: calls.append("clear") or clear()
    )
    factor = torch.ones(64, 64, device="cuda")
    product = torch.zeros_like(factor)

    def step():
        calls.append("step")
        torch.mm(factor, factor, out=product)

    lane = Lane(factor.device, 0)
    with lane.branched(), lane.entered():
        step()
        replay = lane.record(step)
        assert calls == ["step", "clear", "step", "clear"]
        Lane(factor.device, 0).record(step)  # and destroyed at once
        lane.give_back_memory()
        product.zero_()
        replay()
    assert product.eq(64).all()


class RandomFeatures(nn.Module):
    """A layer that none of the model's arrays describes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("factors", torch.randn(64), persistent=False)

    def forward(self, images):
        return images.flatten(1)[:, :64] * self.factors


def on_random_features(num_classes, in_channels):
    return nn.Sequential(RandomFeatures(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, num_classes))


@pytest.mark.exhaustive
def test_all_lanes_train_the_same_model(tmp_path, repeatable):
    changes = {"model.name": "test_gpu:on_random_features", "seed": 1, "rounds": 1}
    changes |= {"data.limit": 100, "partition.clients": 3, "partition.scheme": "iid"}
    changes |= {"train.batch-size": 4, "train.device": "cuda"}
    for lanes in (1, 2):
        quick_run(tmp_path / str(lanes), changes | {"train.batch-clients": lanes})
    assert_close(weights(tmp_path / "2"), weights(tmp_path / "1"), atol=0)


@pytest.mark.parametrize("graphs", ["auto", True])
def test_a_step_that_fills_the_card_is_recorded_only_on_request(graphs, monkeypatch, repeatable):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _device: (0, 1000))
    model = tiny_model(device="cuda")
    train(model, random_examples(16, device="cuda"), plain_plan(batch_size=4, cuda_graphs=graphs))
    assert bool(model.recordings[0].replays) == (graphs is True)
    assert any("memory" in note for note in UNSENT.take()) == (graphs == "auto")


@pytest.mark.parametrize("method", CASES)
@pytest.mark.sampled
def test_clients_side_by_side_give_the_eager_model(tmp_path, monkeypatch, method, repeatable):
    lanes = set()
    record = Lane.record
    monkeypatch.setattr(Lane, "record", lambda lane, step: lanes.add(lane) or record(lane, step))
    events = []
    changes = SMALL | CASES[method] | {"method": method, "train.device": "cuda"}
    quick_run(tmp_path / "eager", changes | {"train.cuda-graphs": False})
    quick_run(tmp_path / "fast", changes | {"train.batch-clients": "auto"}, report=events.append)
    assert len(lanes) > 1
    assert not [event for event in events if ", since" in event.get("text", "")]
    assert_close(weights(tmp_path / "fast"), weights(tmp_path / "eager"), atol=1e-3)
    for file in (tmp_path / "eager").glob("clients/*/state-2.safetensors"):
        twin = tmp_path / "fast" / file.relative_to(tmp_path / "eager")
        assert_close(load_file(twin), load_file(file), atol=2e-3)


@pytest.mark.exhaustive
def test_the_number_of_lanes_changes_no_bit(tmp_path, repeatable):
    changes = {"method": "fedloge+fedprox+fedpw+fedavgm+ccvr", "rounds": 2, "data.limit": 512}
    changes |= {"partition.clients": 64, "partition.scheme": "iid", "train.batch-size": 3}
    changes |= {"train.device": "cuda"}
    for lanes in (1, 64):
        summary = quick_run(tmp_path / str(lanes), changes | {"train.batch-clients": lanes})
        assert summary["caveats"] == []
    assert_close(weights(tmp_path / "64"), weights(tmp_path / "1"), atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", CLASS_METHODS)
def test_every_method_runs_on_a_gpu(tmp_path, method):
    changes = {"method": method, "model.name": "convnet", "data.limit": 200, "rounds": 2}
    changes |= {"train.device": "cuda", "train.precision": "auto"}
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
