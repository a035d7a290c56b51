"""Quick rounds are not all stored, and yet no kind of stop changes what a run gives."""

import json
import shutil

import pytest
from helpers import assert_same, interrupted, metrics, quick_run, stop_after, weights

from fedmeadow.server.run import recorder
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.checkpoint_writer import flush_checkpoints
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.algorithms.fedavgm import FedAvgM

RUN = {"method": "fedavgm", "rounds": 4, "data.limit": 200, "train.fraction": 0.5}


@pytest.fixture(autouse=True)
def _never_due(monkeypatch):
    monkeypatch.setattr(recorder, "SECONDS_APART", 1e6)


def stored(out):
    return Checkpoint.load(RunFolder(out).checkpoint)


def stored_round(out):
    return stored(out).round


def assert_resumes_to(out, unbroken):
    quick_run(out, RUN, resume=True)
    assert_same(weights(out), weights(unbroken))
    lines = [[line | {"seconds": 0} for line in metrics(run)] for run in (out, unbroken)]
    assert lines[0] == lines[1]


def test_a_kill_costs_the_rounds_since_the_checkpoint_and_ctrl_c_none(tmp_path, monkeypatch):
    unbroken = tmp_path / "unbroken"

    def as_if_killed(event):
        if event.get("round") == 1:
            flush_checkpoints()
        if event.get("round") == 3:
            shutil.copytree(unbroken, tmp_path / "killed")

    quick_run(unbroken, RUN, report=as_if_killed)
    assert stored_round(unbroken) == 4
    assert (stored_round(tmp_path / "killed"), len(metrics(tmp_path / "killed"))) == (1, 3)
    assert_resumes_to(tmp_path / "killed", unbroken)

    def stop(part, model, round_):
        if round_.number == 3:
            raise KeyboardInterrupt
        return model

    def spoil_state(part, delta, round_):
        if round_.number == 3:
            for array in part.state.values():
                array += 1  # in place, as a user's method may
        return delta

    with monkeypatch.context() as patch:
        patch.setattr(FedAvgM, "correct", spoil_state)
        patch.setattr(FedAvgM, "refine", stop)
        with pytest.raises(KeyboardInterrupt):
            quick_run(tmp_path / "stopped", RUN)
    assert stored_round(tmp_path / "stopped") == 2
    assert_resumes_to(tmp_path / "stopped", unbroken)


@pytest.mark.parametrize(
    "changes", [{"method": "moon"}, {"privacy.secure": True, "train.fraction": 1.0}]
)
def test_a_round_that_leaves_traces_at_its_clients_is_stored_at_once(tmp_path, changes):
    def check(event):
        if event["event"] == "round":
            assert stored_round(tmp_path) == event["round"]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quick_run(tmp_path, RUN | changes, report=check)


@pytest.mark.exhaustive
@pytest.mark.processes
def test_ctrl_c_on_ray_loses_no_round_that_was_reported(tmp_path):
    long = RUN | {"rounds": 300}
    with pytest.raises(KeyboardInterrupt):
        quick_run(tmp_path / "ray", long, engine="ray", workers=2, report=stop_after(3))
    done = stored_round(tmp_path / "ray")
    assert 3 <= done < 300
    assert json.loads((tmp_path / "ray" / "summary.json").read_text())["rounds"] == done
    interrupted(tmp_path / "inline", long, done)
    assert_same(stored(tmp_path / "ray").model, stored(tmp_path / "inline").model)
