"""Whole runs with the inline engine: the run folder, faults and resuming."""

import gc
import json
import shutil
import tomllib
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import (
    assert_same,
    federation_of,
    interrupted,
    metrics,
    quick_run,
    tiny_model,
    weights,
    write_class_folders,
)

from fedmeadow import api
from fedmeadow.client.state import PrivateState
from fedmeadow.client.worker import Worker
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.server.grids import simulated
from fedmeadow.server.store import run_folder
from fedmeadow.server.store.checkpoint import Checkpoint

STATEFUL = {"method": "moon+fedadam+ccvr", "rounds": 6, "train.fraction": 0.5}


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_run_folder_describes_the_released_model(tmp_path):
    changes = {"model.name": "convnet", "data.validation": 0.2, "evaluate.every": 2}
    summary = quick_run(tmp_path, changes)
    assert summary == summary_of(tmp_path)
    assert (summary["format"], summary["status"], summary["rounds"]) == (1, "completed", 3)
    lines = metrics(tmp_path)
    assert [("accuracy" in line, line["clients"]) for line in lines] == [(0, 4), (1, 4), (1, 4)]
    assert summary["stages"] == {"trained": lines[-1]["accuracy"], "ccvr": summary["accuracy"]}

    model, fresh = api.load_model(tmp_path), tiny_model("convnet", classes=10).arrays()
    assert lines[0]["bytes_up"] == pytest.approx(
        4 * sum(a.nbytes for a in fresh.values()), rel=0.02
    )
    for name, array in fresh.items():
        assert (weights(tmp_path)[name].shape, weights(tmp_path)[name].dtype) == (
            array.shape,
            array.dtype,
        )
    data = federation_of(changes)
    right = (
        model(torch.tensor(data.pool.inputs(np.arange(1797)))).argmax(1).numpy() == data.pool.labels
    )
    validation = np.concatenate([holding.validation for holding in data.clients.values()])
    assert summary["accuracy"] == pytest.approx(right[data.test].mean())
    assert summary["validation_accuracy"] == pytest.approx(right[validation].mean())
    recall = np.array(
        [right[data.test][data.pool.labels[data.test] == c].mean() for c in range(10)]
    )
    for client in summary["clients"]:
        labels = data.pool.labels[data.clients[client["name"]].train]
        assert client["samples"] == len(labels)
        assert client["accuracy"] == pytest.approx(recall[labels].mean())


def test_the_resolved_config_gives_the_same_model_and_another_seed_does_not(tmp_path):
    api.run(
        None,
        {"rounds": 1, "data.limit": 99, "method": "fedavg"},
        out=tmp_path / "a",
        engine="inline",
    )
    config = tmp_path / "a" / "config.toml"
    resolved = tomllib.loads(config.read_text())
    assert resolved["train"]["precision"] != "auto"
    assert resolved["data"]["image-size"] == 32
    api.run(config, out=tmp_path / "b", engine="inline")
    api.run(config, {"seed": 1}, out=tmp_path / "c", engine="inline")
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_no_rounds_is_a_finish_on_the_initial_model(tmp_path):
    summary = quick_run(tmp_path, {"rounds": 0, "method": "lda"})
    assert summary["stages"]["trained"] < 0.3 < 0.7 < summary["accuracy"]
    assert metrics(tmp_path) == []


def test_nothing_is_overwritten(tmp_path):
    quick_run(tmp_path / "run")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    before = contents(tmp_path)
    for name, message in [("run", "--resume"), ("mine", "not empty"), ("mine/notes.txt", "a file")]:
        with pytest.raises(InputError, match=message):
            quick_run(tmp_path / name)
    assert quick_run(tmp_path / "run", resume=True) == summary_of(tmp_path / "run")
    assert contents(tmp_path) == before


def test_a_folder_in_use_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_WAIT_SECONDS", 0)
    with (
        run_folder.RunFolder(tmp_path).locked(),
        pytest.raises(InputError, match="Another process"),
    ):
        quick_run(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [{"data.source": "nowhere"}, {"model.name": "no.such:net"}, {"partition.clients": 9999}],
)
def test_bad_input_leaves_no_folder(tmp_path, changes):
    with pytest.raises(InputError):
        quick_run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("number", [3, 6])
def test_resuming_equals_an_unbroken_run_even_in_another_place(tmp_path, number):
    unbroken = quick_run(tmp_path / "unbroken", STATEFUL)
    stopped = summary_of(interrupted(tmp_path / "stopped", STATEFUL, number))
    assert (stopped["status"], stopped["rounds"]) == ("interrupted", number)
    moved = (tmp_path / "stopped").rename(tmp_path / "moved")
    assert api.run(out=moved, resume=True, engine="inline") == unbroken
    assert_same(weights(moved), weights(tmp_path / "unbroken"))


def test_a_round_that_missed_its_checkpoint_leaves_no_trace(tmp_path, monkeypatch):
    quick_run(tmp_path / "unbroken", STATEFUL)
    save = Checkpoint.save

    def full_disk(checkpoint, path):
        if checkpoint.round == 4:
            raise OSError("disk full")
        save(checkpoint, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):  # noqa: PT012
        patch.setattr(Checkpoint, "save", full_disk)
        quick_run(tmp_path / "run", STATEFUL)
    assert summary_of(tmp_path / "run")["status"] == "failed"
    quick_run(tmp_path / "run", STATEFUL, resume=True)
    assert_same(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))
    assert [line["round"] for line in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def test_a_bad_or_mismatched_checkpoint_is_named_and_nothing_changes(tmp_path):
    run = interrupted(tmp_path / "run", STATEFUL)
    other = interrupted(tmp_path / "other", STATEFUL | {"seed": 1}, 1)
    checkpoint = run / "checkpoint" / "state.safetensors"

    def refused(changes, message):
        before = contents(run)
        with pytest.raises(InputError, match=message):
            quick_run(run, STATEFUL | changes, resume=True)
        assert contents(run) == before

    refused({"train.lr": 0.5}, r"train\.lr was 0\.02 and is now 0\.5")
    refused({"method": "fedavg"}, "method was")
    shutil.copy(other / "checkpoint" / "state.safetensors", checkpoint)
    refused({}, r"state\.safetensors: seed was 1")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    refused({}, r"state\.safetensors is damaged")


def test_data_may_move_but_not_change(tmp_path):
    data = write_class_folders(tmp_path / "data", {"a": 20, "b": 20})
    run = interrupted(tmp_path / "run", {"data.source": data}, 1)
    shutil.copytree(data, tmp_path / "copy")
    shutil.copy(data / "a" / "0.png", data / "a" / "1.png")
    with pytest.raises(InputError, match="has changed"):
        quick_run(run, {"data.source": data}, resume=True)
    assert quick_run(run, {"data.source": tmp_path / "copy"}, resume=True)["rounds"] == 3


def test_client_state_keeps_the_accepted_version_until_a_newer_one_is_named(tmp_path):
    state = PrivateState(tmp_path, "north")
    for version, accepted in [(1, 0), (2, 1), (3, 1), (5, 3)]:  # round 2's reply was lost
        assert state.load(accepted) == ({"v": accepted} if accepted else {})
        state.save(version, {"v": np.array(version)}, accepted)
    assert len(list(tmp_path.iterdir())) == 2


def break_loader(monkeypatch, names):
    load = Worker.examples

    def examples(worker, clients, split):
        if set(clients) & set(names):
            raise OSError("the scanner is offline")
        return load(worker, clients, split)

    def shared_features(worker, _client, features):
        """The test set that dealt clients share is no one's own, so it stays readable."""
        return features.model.extract(worker.load(worker.test_rows).inputs)

    monkeypatch.setattr(Worker, "examples", examples)
    monkeypatch.setattr(Worker, "test_features", shared_features)


def test_a_loader_that_raises_on_one_client_is_named(tmp_path, monkeypatch):
    break_loader(monkeypatch, ["client-1"])
    summary = quick_run(tmp_path)
    line = metrics(tmp_path)[0]
    assert (line["clients"], line["failed"]) == (3, 1)
    assert line["failures"] == {"client-1": "OSError: the scanner is offline"}
    assert any("3 of 4 clients answered ccvr" in note for note in summary["notes"])
    assert [client["accuracy"] is None for client in summary["clients"]] == [0, 1, 0, 0]


def test_when_all_fail_the_run_stops_and_keeps_its_last_checkpoint(tmp_path, monkeypatch):
    def report(event):
        if event.get("round") == 2:
            break_loader(monkeypatch, [f"client-{number}" for number in range(4)])

    with pytest.raises(RunError, match=r"round 3\. client-0, client-1.*scanner is offline"):
        quick_run(tmp_path / "run", report=report)
    summary = summary_of(tmp_path / "run")
    assert (summary["status"], summary["rounds"], summary["accuracy"]) == ("failed", 2, None)
    monkeypatch.undo()
    assert quick_run(tmp_path / "run", resume=True) == quick_run(tmp_path / "unbroken")


def test_empty_tiny_and_unscorable_clients_are_named(tmp_path):
    write_class_folders(tmp_path / "data" / "train", {"a": 1, "b": 2, "c": 5, "d": 33})
    write_class_folders(tmp_path / "data" / "test", {"b": 2, "c": 2, "d": 2})
    changes = {
        "data.source": tmp_path / "data",
        "model.name": "convnet",
        "train.batch-size": 32,
        "partition.clients": 30,
        "partition.alpha": 1e-5,
        "partition.min-samples": 0,
    }
    summary = quick_run(tmp_path / "run", changes)
    scored = {client["samples"]: client["accuracy"] is not None for client in summary["clients"]}
    assert scored == {0: False, 1: False, 2: True, 5: True, 33: True}
    assert all(line["failed"] == 0 for line in metrics(tmp_path / "run"))
    notes = " ".join(summary["notes"])
    assert "Skipped, with no training examples: client-" in notes
    assert "Not scored, for lack of test examples like theirs: client-" in notes


def traced(out, changes):
    """Bytes in use after each round, and at the peak of the last round but one."""
    levels, peaks = [], []

    def report(event):
        if event["event"] == "round" and tracemalloc.is_tracing():
            if event["round"] % 10 == 0:
                gc.collect()
            level, peak = tracemalloc.get_traced_memory()
            levels.append(level), peaks.append(peak)
            tracemalloc.reset_peak()
            if event["round"] == changes["rounds"] - 1:  # tracing makes the rest slow
                tracemalloc.stop()

    tracemalloc.start()
    try:
        quick_run(out, changes | {"method": "fedavgm", "evaluate.every": 0}, report=report)
    finally:
        tracemalloc.stop()
    return levels, peaks[-1]


@pytest.mark.exhaustive
def test_memory_levels_off_over_rounds(tmp_path):
    levels, _ = traced(tmp_path, {"rounds": 100, "data.limit": 40})
    model_bytes = sum(array.nbytes for array in weights(tmp_path).values())
    assert levels[89] - levels[29] < 10 * model_bytes


@pytest.mark.exhaustive
def test_memory_follows_the_pack_not_the_cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(simulated, "PACK_BYTES", 2 << 20)
    changes = {"model.name": "convnet", "data.limit": 200, "rounds": 2}
    quick_run(tmp_path / "warm-up", changes | {"method": "fedavgm"})  # imports would inflate `few`
    _, few = traced(tmp_path / "few", changes | {"partition.clients": 10})
    _, many = traced(tmp_path / "many", changes | {"partition.clients": 200})
    model_bytes = sum(array.nbytes for array in weights(tmp_path / "few").values())
    assert many - few < 10 * model_bytes
