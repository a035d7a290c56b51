"""Choosing among several cards. They are made up, so this shows who gets which, and no more."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import get_ident
from types import SimpleNamespace

import pytest
import torch
from helpers import quick_run
from typer.testing import CliRunner

from fedmeadow.cli.main import app
from fedmeadow.client import worker
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common import device
from fedmeadow.common.config.settings import Experiment, Train, validate
from fedmeadow.common.errors import ExperimentError, InputError
from fedmeadow.launch.environment import simulation_environment
from fedmeadow.launch.resources import size_workers

# Starts the simulation's own workers, and prints the cards that Ray has left each of them.
ASK_WORKERS = """
import json, os, sys, time
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from fedmeadow.launch import ray_simulation
from fedmeadow.launch.resources import Resources
from fedmeadow.strategies.channel.clients import wait_for_nodes

resources = Resources.model_validate_json(sys.argv[1])
client, server = ClientApp(), ServerApp()

@client.query()
def tell(message, context):
    time.sleep(1)  # so that each message takes a worker of its own
    seen = ConfigRecord({"cards": os.environ["CUDA_VISIBLE_DEVICES"]})
    return Message(RecordDict({"seen": seen}), reply_to=message)

@server.main()
def ask(grid, context):
    nodes = wait_for_nodes(grid, resources.workers)
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
    cards = sorted(reply.content["seen"]["cards"] for reply in replies)
    Path(sys.argv[2], "cards.json").write_text(json.dumps(cards))

ray_simulation.WorkerApp = lambda: client
ray_simulation.simulate(server, resources, Path(sys.argv[2]))
"""


@pytest.fixture
def current(monkeypatch):
    """Pretends that there are two cards, and returns each thread's current one."""
    chosen = {}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda card: chosen.update({get_ident(): card}))
    monkeypatch.setattr(device, "require_working", lambda *_: None)
    return chosen


def test_a_named_card_is_taken_and_a_missing_one_is_named(current):
    assert device.pick_device("cuda:1", in_child=True) == torch.device("cuda", 1)
    assert not current
    assert [device.pick_device("cuda:1")] == list(current.values())
    with pytest.raises(ExperimentError, match="the last card here is 'cuda:1'"):
        device.pick_device("cuda:2")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:01", "cuda:0,1", "cpu:0", 1])
def test_any_other_device_is_refused(name):
    with pytest.raises(InputError, match=r"train\.device"):
        validate(Train, {"device": name}, "train.")


def test_each_thread_that_serves_a_site_is_on_its_card(current, monkeypatch):
    card = torch.device("cuda", 1)
    monkeypatch.setattr(worker, "_warm", {("start", None): SimpleNamespace(device=card)})
    with ThreadPoolExecutor(1) as thread:
        thread.submit(worker.worker_for, SimpleNamespace(start="start", units=None), None).result()
    assert list(current.values()) == [card]
    assert get_ident() not in current


def test_a_sites_own_device_wins_over_the_experiments():
    experiment = Experiment(train=Train(device="cuda"))
    for own, used in (({}, "cuda"), ({"device": "cuda:1"}, "cuda:1"), ({"device": "cpu"}, "cpu")):
        site = SiteSettings.of({"name": "north", "data": "digits"} | own)
        assert site.adopt(experiment).train.device == used
    with pytest.raises(InputError, match="node-config: device"):
        SiteSettings.of({"name": "north", "data": "digits", "device": "gpu"})


@pytest.mark.parametrize("flags", [["--device", "cuda:7"], ["--set", "train.device=cuda:7"]])
def test_join_names_a_missing_card_before_it_connects(flags, current, tmp_path):
    link = ["--insecure", "--name", "north", "--server", "127.0.0.1:1", "--state", str(tmp_path)]
    result = CliRunner().invoke(app, ["join", "--data", "digits", *link, *flags])
    assert result.exit_code == 2
    assert "the last card here is 'cuda:1'" in result.stderr


def test_a_cluster_deals_out_its_own_cards(tmp_path):
    with pytest.raises(InputError, match="deals out its own"):
        quick_run(tmp_path, {"train.device": "cuda:1"}, engine="ray", ray_address="127.0.0.1:1")


@pytest.mark.exhaustive
@pytest.mark.processes
@pytest.mark.parametrize(("wanted", "cards"), [("cuda", "4455"), ("cuda:1", "55")])
def test_rays_workers_spread_over_all_cards_or_keep_to_the_named_one(wanted, cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr("fedmeadow.launch.resources.WORKERS_PER_GPU", 2)
    resources = size_workers(Experiment(train=Train(device=wanted)), 16, gpus=2, wanted=None)
    with TemporaryDirectory(dir="/tmp") as short:  # for Ray's sockets
        environment = simulation_environment(Path(short), threads=1)
        command = [sys.executable, "-c", ASK_WORKERS, resources.model_dump_json(), short]
        subprocess.run(command, env=environment, check=True, timeout=200)
        assert json.loads(Path(short, "cards.json").read_text()) == list(cards)
