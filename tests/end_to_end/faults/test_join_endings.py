"""`join` ends well only if the site has its models."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import metrics, stop_after
from machines import free_port
from threaded_sites import NAMES, ONE_AT_A_TIME
from typer.testing import CliRunner

from fedmeadow.cli.main import app
from fedmeadow.client import release
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.deployment import attendant
from fedmeadow.deployment import join as joining
from fedmeadow.deployment.connection import DisconnectedError
from fedmeadow.deployment.direct import site as direct_site
from fedmeadow.deployment.direct.grid import DirectGrid, listening

SHORT = {"method": "fedavg", "rounds": 2}


@pytest.fixture
def join(sites, monkeypatch):
    """Starts the command's own loop for client-2."""

    def one_at_a_time(*arguments, answer=attendant.client_app):
        with ONE_AT_A_TIME:
            return answer(*arguments)

    def start(wait=60):
        own = {"data": str(sites.data["client-2"]), "state": str(sites.root / "state")}
        site = SiteSettings.of(own | {"name": "client-2"})
        return pool.submit(joining.join, sites.connection("client-2"), site, wait, lambda _: None)

    monkeypatch.setattr(attendant, "client_app", one_at_a_time)
    monkeypatch.setattr(joining, "_RETRY_SECONDS", 0.05)
    sites.join(*NAMES[:2])
    with ThreadPoolExecutor(2) as pool:
        yield start


def test_a_site_that_misses_the_release_fails_and_gets_its_models_later(sites, join):
    def full_disk(path, *arguments, save=release.save_model):
        if "client-2" in path.parts:
            raise OSError(28, "No space left on device")
        save(path, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(release, "save_model", full_disk)
        joined = join()
        assert list(sites.serve(SHORT)["undelivered"]) == ["client-2"]
        with pytest.raises(RunError, match=r"did not get its models.*--resume.*No space left"):
            joined.result(60)
    joined = join()
    summary = sites.serve(SHORT, resume=True)
    assert (summary["caveats"], summary["undelivered"]) == ([], {})
    released = (sites.out / "model.safetensors").read_bytes()
    assert (joined.result(60) / "model.safetensors").read_bytes() == released


def test_a_site_with_its_models_ends_well_if_the_server_vanishes(sites, join, monkeypatch):
    monkeypatch.setattr(DirectGrid, "dismiss", lambda _: None)
    joined = join(wait=3)
    sites.serve(SHORT)
    assert (joined.result(60) / "personal.safetensors").exists()


def test_a_site_whose_data_has_changed_is_told(sites, join):
    first = sites.join("client-2", returns=False, once=True)
    with pytest.raises(KeyboardInterrupt):
        sites.serve(SHORT, on=stop_after(1))
    first.result(60)
    sites.data["client-2"] = sites.data["client-0"]
    (sites.out / "metrics.jsonl").unlink()  # a lost log costs only its lines
    joined = join()
    sites.serve(SHORT | {"faults.grace": 2, "faults.allow-missing": True}, resume=True)
    with pytest.raises(InputError, match="refused client-2: the data of client-2 has changed"):
        joined.result(60)
    assert [line["round"] for line in metrics(sites.out)] == [2]


def test_a_state_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.full((4, 8, 8), 200, np.uint8), y=[0, 1, 0, 1])
    (tmp_path / "file").touch()
    words = ["join", "--insecure", "--server", "127.0.0.1:1", "--name", "a", "--wait", "0"]
    words += ["--data", str(tmp_path / "data.npz"), "--state", str(tmp_path / "file")]
    result = CliRunner().invoke(app, words)
    assert (result.exit_code, "Cannot write" in result.stderr) == (2, True)


def test_a_site_leaves_a_server_that_never_greets_it(monkeypatch):
    monkeypatch.setattr(direct_site, "GREETING_SECONDS", 0.2)
    monkeypatch.setattr(DirectGrid, "admit", lambda _grid, _proxy: None)
    address = f"127.0.0.1:{free_port()}"
    with listening(address, None, print), pytest.raises(DisconnectedError):
        direct_site.Connection(address, "east").attend(print, print, print)
