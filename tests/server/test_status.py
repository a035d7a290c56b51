"""`status` of a run that is live, ended, dead or frozen."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import interrupted
from machines import wait_until
from threaded_sites import NAMES
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.cli.main import app
from fedmeadow.server import status
from fedmeadow.server.store import status_file
from fedmeadow.server.store.run_folder import RunFolder


@pytest.fixture(autouse=True)
def quick_beat(monkeypatch):
    monkeypatch.setattr(status_file, "BEAT_SECONDS", 0.05)


def printed(*words):
    return CliRunner().invoke(app, ["status", *map(str, words)], catch_exceptions=False).stdout


def test_a_live_run_names_whom_it_waits_for(sites):
    trained, go_on = [], threading.Event()

    def hang_in_round_2(kind):
        trained.extend([kind] if kind == "train" else [])
        if len(trained) == 2:
            go_on.wait(120)

    def shows(phase, done, here):
        if not RunFolder(sites.out).status.exists():
            return False
        now = api.status(sites.out)
        idle = sum(site["state"] == "idle" for site in now["sites"])
        found = now["state"], now["phase"], now["round"], now["waiting_for"], idle
        return found == ("running", phase, done, ["client-2"], here)

    with ThreadPoolExecutor(1) as pool:
        sites.join(*NAMES[:2])
        served = pool.submit(sites.serve)
        wait_until(lambda: shows("gathering", 0, 2), "the roll call", 120)
        assert "2 of 3 sites are here" in (text := printed(sites.out))
        assert "client-2  not joined" in text
        sites.join("client-2", hear=hang_in_round_2)
        wait_until(lambda: shows("training", 1, 2), "round 2", 120)
        assert "In round 2 of 3" in (text := printed(sites.out))
        assert "client-2  working on training" in text
        assert api.status(sites.out)["seconds_left"] is not None
        go_on.set()
        served.result()
    assert any(note.endswith("Missing: client-2.") for note in sites.notes)
    ended = json.loads(printed(sites.out, "--json"))
    assert (ended["state"], ended["round"], ended["waiting_for"]) == ("completed", 3, [])
    assert all(site["last_reply"] for site in ended["sites"])


def test_a_dead_server_is_told_from_a_frozen_one(tmp_path, monkeypatch):
    monkeypatch.setattr(status, "BEAT_SECONDS", 1e-3)
    folder = RunFolder(interrupted(tmp_path, {}, 2))
    assert api.status(tmp_path)["state"] == "interrupted"
    folder.summary.unlink()  # as after SIGKILL
    assert "is dead" in (text := printed(tmp_path))
    assert "2 of 3 rounds" in text
    with folder.locked():
        assert api.status(tmp_path)["state"] == "frozen"


def test_a_released_run_has_a_status_without_the_file(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1/interrupted", tmp_path / "run")
    found = api.status(tmp_path / "run")
    assert (found["state"], found["round"], found["rounds"]) == ("interrupted", 2, 3)
