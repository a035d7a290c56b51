"""Under Ray, the command leaves the card to its workers, and none of them leaves it unseen."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import QUICK, quick_run

from fedmeadow.client.app import app as client_app
from fedmeadow.common import device
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import RunError
from fedmeadow.launch.ray_engine import RayEngine
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.server.roll_call import roll_call
from fedmeadow.strategies.experiment import make_experiment

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a card that fails")
AUTO = {"train.device": "auto", "method": "fedavg", "rounds": 1}


@pytest.fixture
def card(monkeypatch):
    """This process alone finds a card. The list has an entry for each of its own uses of it."""
    ones = torch.ones
    uses = []

    def pretend(*shape, **keywords):
        if keywords.get("device") == "cuda":
            uses.append(keywords.pop("device"))
        return ones(*shape, **keywords)

    monkeypatch.setattr(torch, "ones", pretend)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    device._or_cpu.cache_clear()
    yield uses
    device._or_cpu.cache_clear()


def test_the_command_has_the_card_tried_by_a_child(card, tmp_path, monkeypatch):
    def stop(_engine, _job, resources, _report):
        raise RunError(f"{resources.gpus} GPUs")

    monkeypatch.setattr(RayEngine, "warm_up", lambda _engine: None)
    monkeypatch.setattr(RayEngine, "start", lambda _engine, _resources: None)
    monkeypatch.setattr(RayEngine, "run", stop)
    warning = "Using the CPU, as PyTorch cannot compute on cuda: .*Error"
    with pytest.warns(UserWarning, match=warning), pytest.raises(RunError, match="0 GPUs"):
        quick_run(tmp_path, AUTO, engine="ray")
    assert not card


def test_a_worker_with_a_share_of_a_card_never_takes_the_cpu(tmp_path, monkeypatch):
    ray = SimpleNamespace(is_initialized=lambda: True, get_gpu_ids=lambda: [0])
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(RunError, match=r"cannot compute on its GPU.*lower --workers.*Error"):
        quick_run(tmp_path / "auto", AUTO)
    assert quick_run(tmp_path / "cpu", AUTO | {"train.device": "cpu"})["status"] == "completed"


def test_a_run_states_no_precision_that_only_some_workers_have(tmp_path, monkeypatch):
    precisions = iter(["bf16", "fp32"])
    monkeypatch.setattr("fedmeadow.client.worker.pick_precision", lambda *_: next(precisions))
    experiment = make_experiment(read_tables(None, QUICK | {"train.precision": "auto"}))
    notes = []
    clients = roll_call(InlineGrid(client_app, 2), experiment, tmp_path, "run", notes.append)
    assert clients.roster.precision == "auto"
    assert "compute in bf16 and fp32" in notes[0]


@pytest.mark.exhaustive
@pytest.mark.processes
def test_real_workers_that_cannot_use_the_card_end_the_run(card, tmp_path, monkeypatch):
    monkeypatch.setattr("fedmeadow.common.device._try_in_child", lambda _name: None)
    with pytest.raises(RunError, match="cannot compute on its GPU"):
        quick_run(tmp_path, AUTO, engine="ray", workers=2)
