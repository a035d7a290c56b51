"""The recorded and the batched step against the eager one. A CPU has no graphs, so here a
recording is replayed by running it again on its own tensors."""

import numpy as np
import pytest
import torch
from helpers import assert_close, plain_plan, quick_run, random_examples, tiny_model, weights
from safetensors.numpy import load_file

from fedmeadow.common.notices import UNSENT
from fedmeadow.common.sums import ExactSum
from fedmeadow.common.training.device_sum import DeviceSum
from fedmeadow.common.training.fast import batched, cuda_graphs
from fedmeadow.common.training.loop import train

SMALL = {"rounds": 2, "data.limit": 150, "train.batch-size": 16, "train.schedule": "cosine"}
SMALL |= {"train.weight-decay": 0.01, "train.clip": 1.0, "train.epochs": 2}
NARROW = {"model.name": "convnet", "model.widths": [0.25, 0.125], "distill.epochs": 0}
CASES = {
    "fedpw+ccvr": {"data.augment": "crop"},
    "fedloge": {},
    "fedprox+balanced-softmax": {},
    "moon": {},
    "scaffold": {},
    "heterofl+fedfd": NARROW,
    "heterofl": NARROW | {"model.name": "cnn", "data.image-size": 16},  # with the scaler
}


@pytest.fixture
def recordings(monkeypatch):
    made = []

    def record(recording, step):
        made.append(recording)
        return step

    monkeypatch.setattr(cuda_graphs, "can_record_on", lambda _: True)
    monkeypatch.setattr(cuda_graphs.Recording, "record", record)
    return made


@pytest.mark.parametrize("method", CASES)
@pytest.mark.sampled
def test_both_executors_give_the_eager_models(tmp_path, recordings, monkeypatch, method):
    changes, stacks = SMALL | {"method": method} | CASES[method], []
    monkeypatch.setattr(
        batched._Stack, "train", lambda s, real=batched._Stack.train: stacks.append(real(s))
    )
    quick_run(tmp_path / "eager", changes)
    for name, fast in (("cuda-graphs", "auto"), ("batch-clients", 4)):
        events = []
        quick_run(tmp_path / name, changes | {f"train.{name}": fast}, report=events.append)
        assert not [event for event in events if ", since" in event.get("text", "")]
        assert_close(weights(tmp_path / name), weights(tmp_path / "eager"), atol=2e-4)
        for file in (tmp_path / "eager").glob("clients/*/state-2.safetensors"):
            twin = tmp_path / name / file.relative_to(tmp_path / "eager")
            assert_close(load_file(twin), load_file(file), atol=2e-3)
    assert stacks
    # One for each model, whatever the client and the rate. SCAFFOLD's round 1 has no correction.
    assert len(set(recordings)) == len(changes.get("model.widths", [1])) + (method == "scaffold")
    assert all(recording.replays for recording in recordings)


def test_a_full_batch_under_many_methods_loses_no_client(tmp_path):
    changes = {"method": "fedloge+fedprox+fedpw+fedavgm+ccvr", "rounds": 1, "data.limit": 256}
    changes |= {"partition.clients": 64, "partition.scheme": "iid", "train.batch-clients": 64}
    assert quick_run(tmp_path, changes)["caveats"] == []


def test_a_run_says_once_why_it_trains_eagerly(tmp_path, recordings):
    changes = {"train.optimiser": "adamw", "train.cuda-graphs": "auto", "train.batch-clients": 4}
    events = []
    quick_run(tmp_path, SMALL | changes, report=events.append)
    assert sorted(event["text"] for event in events if ", since" in event.get("text", "")) == [
        "Clients train one by one, since the optimiser is adamw.",
        "Training runs without CUDA graphs, since the optimiser is adamw.",
    ]
    assert not recordings


def test_auto_goes_on_eagerly_when_recording_fails(recordings, monkeypatch):
    def refuse(*_):
        raise RuntimeError("the model reads a value back")

    monkeypatch.setattr(cuda_graphs.Recording, "record", refuse)
    eager, fallen_back, examples = tiny_model(), tiny_model(), random_examples(40)
    train(eager, examples, plain_plan(batch_size=10))
    train(fallen_back, examples, plain_plan(batch_size=10, cuda_graphs="auto"))
    assert_close(fallen_back.arrays(), eager.arrays())
    assert "reads a value back" in UNSENT.take()[0]
    with pytest.raises(RuntimeError, match="reads a value back"):
        train(tiny_model(), examples, plain_plan(batch_size=10, cuda_graphs=True))


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e6])
def test_a_sum_on_the_device_has_the_servers_bits(scale):
    rng = np.random.default_rng(0)
    origin, *terms = (scale * rng.standard_normal((6, 40, 30, 7, 7))).astype(np.float32)
    on_server, on_device, merged = ExactSum(), DeviceSum(), ExactSum()
    for weight, term in enumerate(terms, start=997):
        on_server.add_difference("w", term, origin, weight)
        layout = torch.channels_last if weight % 2 else torch.contiguous_format
        tensor = torch.from_numpy(term).contiguous(memory_format=layout)
        on_device.add("w", tensor, origin, weight, on_device.ranges({"w": tensor})["w"])
    merged.merge(on_device.words())
    np.testing.assert_array_equal(merged.total()["w"], on_server.total()["w"])
