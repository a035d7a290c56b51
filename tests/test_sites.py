"""Who may join, and what a fault costs. Real gRPC and TLS, with the sites as threads."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from helpers import QUICK, assert_same, metrics, quick_run, weights, write_class_folders
from machines import free_port, wait_until

from fedmeadow import api
from fedmeadow.client.app import app as client_app
from fedmeadow.client.worker import release_worker
from fedmeadow.common import wire
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models import pretrained
from fedmeadow.common.packing import pack, unpack
from fedmeadow.launch.credentials import Bundle, add_sites, create_federation, revoke_site
from fedmeadow.launch.direct.site import Connection, DisconnectedError
from fedmeadow.launch.join import check_server, choose_connection
from fedmeadow.launch.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

NAMES = ["client-0", "client-1", "client-2"]
SETTINGS = QUICK | {"method": "fedloge+ccvr", "partition.clients": 3, "faults.grace": 0.5}
ONE_AT_A_TIME = threading.Lock()  # the sites share PyTorch's global state


class Crash(BaseException):
    """The site's process dies."""


class Sites:
    def __init__(self, root):
        self.root, self.address = root, f"127.0.0.1:{free_port()}"
        self.federation, self.out = root / "federation", root / "run"
        self.notes, self.pool, self.over = [], ThreadPoolExecutor(8), threading.Event()
        write_sites(make_experiment(read_tables(None, SETTINGS)), root)
        create_federation(self.federation, ["127.0.0.1"], NAMES)

    def connection(self, name):
        return choose_connection(self.federation / "sites" / name, self.address, None, False)

    def join(self, *names, meddle=None, returns=True, config=None):
        """`meddle(round, reply)` sees each reply to a training message before it is sent."""
        for name in names:
            own = {"name": name, "data": str(self.root / "sites" / name)}
            own |= {"state": str(self.root / "state")} | (config or {})
            joined = self.pool.submit(self._attend, name, own, meddle, returns)
        return joined

    def serve(self, changes=None, on=None, **keywords):
        def report(event):
            self.notes.append(event.get("text", ""))
            if on:
                on(event)

        keywords |= {"out": self.out, "federation": self.federation, "address": self.address}
        return api.serve(None, SETTINGS | (changes or {}), report=report, **keywords)

    def _attend(self, name, config, meddle, returns):
        def answer(message):
            with ONE_AT_A_TIME:
                reply = client_app(message, Context(1, 0, config, RecordDict(), {}))
            if meddle and message.metadata.message_type == "train":
                meddle(unpack(message.content)[name][wire.CONFIG][wire.ROUND], reply)
            return reply

        connection = self.connection(name)
        while not self.over.wait(0.05):
            try:
                with suppress(DisconnectedError):
                    return connection.attend(answer, lambda: None)
            except Crash:
                if not returns:
                    return None


@pytest.fixture
def sites(tmp_path):
    sites = Sites(tmp_path)
    yield sites
    sites.over.set()
    sites.pool.shutdown()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    quick_run(out := tmp_path_factory.mktemp("unbroken"), SETTINGS)
    return weights(out)


def once_in_round(number, fault):
    pending = [number]

    def meddle(current, reply):
        if current in pending:
            pending.clear()
            fault(reply)

    return meddle


def crash(_reply):
    raise Crash


def failures(sites):
    return [line["failures"] for line in metrics(sites.out)]


def test_a_site_that_restarts_in_mid_round_costs_nothing(sites, unbroken):
    sites.join("client-2", meddle=once_in_round(2, crash))
    sites.join("client-1", "client-0")
    sites.serve({"faults.grace": 60})
    assert "client-2 is back." in sites.notes
    assert_same(weights(sites.out), unbroken)


def test_a_site_that_dies_costs_only_its_own_updates(sites):
    sites.join("client-0", meddle=once_in_round(2, crash), returns=False)
    sites.join("client-1", "client-2")
    summary = sites.serve()
    assert [list(failed) for failed in failures(sites)] == [[], ["client-0"], ["client-0"]]
    assert any("2 of 3 clients answered" in note for note in summary["notes"])


def test_a_late_reply_never_enters_a_later_round(sites, tmp_path_factory):
    def hang(_reply):
        wait_until(lambda: len(metrics(sites.out)) == 2, "the deadline")

    def await_return(event):
        if event["event"] == "round" and event["round"] == 2:
            time.sleep(0.3)

    sites.join("client-0", meddle=once_in_round(2, hang))
    sites.join("client-1", "client-2")
    sites.serve({"faults.deadline": 5, "rounds": 6}, on=await_return)
    missed = failures(sites)
    assert missed[1] == {"client-0": "no reply"}

    def refuse(number, reply):
        if missed[number - 1]:
            reply.content = pack({"client-0": "not now"})

    twin = Sites(tmp_path_factory.mktemp("twin"))
    twin.join("client-0", meddle=refuse)
    twin.join("client-1", "client-2")
    twin.serve({"rounds": 6})
    assert_same(weights(sites.out), weights(twin.out))


def test_below_the_quorum_a_run_fails_and_then_resumes(sites, unbroken):
    def refuse(reply):
        reply.content = pack({"client-1": "its disk is full"})

    sites.join("client-1", meddle=once_in_round(3, refuse))
    sites.join("client-0", "client-2")
    with pytest.raises(RunError, match=r"2 of 3 replies to round 3.*client-1.*disk is full"):
        sites.serve({"faults.quorum": 1.0})
    with pytest.raises(InputError, match="ran on real sites"):
        api.run(out=sites.out, resume=True, engine="inline")
    sites.serve({"faults.grace": 60}, resume=True)
    assert_same(weights(sites.out), unbroken)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        (lambda model: {name: array * np.nan for name, array in model.items()}, "NaN"),
        (lambda model: {name: array[:1] for name, array in model.items()}, "shape"),
        (lambda model: model | {"more": np.zeros(1 << 20)}, "far larger"),
    ],
)
def test_a_bad_reply_is_dropped_by_name(sites, arrays, reason):
    def spoil(reply):
        content = unpack(reply.content)["client-1"]
        content[wire.ARRAYS] = wire.to_record(arrays(wire.from_record(content[wire.ARRAYS])))
        reply.content = pack({"client-1": content})

    sites.join("client-1", meddle=once_in_round(1, spoil))
    sites.join("client-0", "client-2")
    sites.serve({"rounds": 2})
    first, second = failures(sites)
    assert reason in first["client-1"]
    assert not second


def test_strangers_are_refused_and_get_no_message(sites):
    create_federation(sites.root / "other", ["127.0.0.1"], ["client-0"])
    other, own = Bundle.open(sites.root / "other/sites/client-0"), sites.connection("client-0")
    received = []

    def knock(event):
        if event["event"] != "start":
            return
        for stranger, why in [
            (replace(own, token=other.token), "token is wrong"),
            (replace(own, name="client-1"), "token is wrong"),
            (replace(own, name="nobody"), "unknown"),
            (replace(own, authority=other.authority), "not from this bundle's authority"),
        ]:
            with pytest.raises(InputError, match=why):
                stranger.attend(received.append, lambda: None)
        with pytest.raises(DisconnectedError, match="connected already"):
            own.attend(received.append, lambda: None)
        with pytest.raises(DisconnectedError):
            Connection(sites.address, own.name).attend(received.append, lambda: None)
        add_sites(sites.federation, ["late"])
        received.append(check_server(sites.connection("late")))

    sites.join(*NAMES)
    sites.serve({"rounds": 1}, on=knock)
    assert received == [f"{sites.address} admits late."]
    assert failures(sites) == [{}]


def test_a_revoked_site_is_dropped_in_mid_run(sites):
    def revoke(event):
        if event["event"] == "round" and event["round"] == 1:
            revoke_site(sites.federation, "client-2")
            time.sleep(0.6)

    revoked = sites.join(*NAMES)
    sites.serve(on=revoke)
    assert [list(failed) for failed in failures(sites)] == [[], ["client-2"], ["client-2"]]
    assert "revoked" in str(revoked.exception(10))
    assert not list((sites.root / "state" / "client-2").rglob("model.safetensors"))


def test_a_site_cannot_pass_as_another_and_the_wait_is_bounded(sites):
    sites.join("client-0", config={"name": "client-2"})
    sites.join("client-1")
    with pytest.raises(RunError, match=r"Only 1 of 3.*key of client-0 calls itself client-2"):
        sites.serve({"faults.wait": 3})


def test_a_cohort_whose_only_site_is_dead_is_drawn_again(sites):
    dead = []

    def first_to_train_dies(name):
        def meddle(_number, _reply):
            if not dead:
                dead.append(name)
                raise Crash

        return meddle

    for name in NAMES:
        sites.join(name, meddle=first_to_train_dies(name), returns=False)
    sites.serve({"train.fraction": 0.3})
    assert any("Round 1 was drawn again" in note for note in sites.notes)
    assert all(line["clients"] == 1 and line["cohort"] != dead for line in metrics(sites.out))


def test_the_only_site_of_a_width_may_die(sites):
    sites.join("client-1", meddle=once_in_round(2, crash), returns=False)
    sites.join("client-0", "client-2")
    summary = sites.serve({"method": "heterofl", "model.name": "convnet", "model.widths": [1, 0.5]})
    assert [client["accuracy"] is None for client in summary["clients"]] == [False, True, False]


def test_a_site_whose_data_changes_is_left_out(sites):
    def change(event):
        if event["event"] == "round" and event["round"] == 1:
            shutil.copy(sites.root / "sites/client-0/train.parquet", sites.root / "sites/client-1")
            release_worker()

    sites.join(*NAMES)
    sites.serve(on=change)
    assert "data has changed" in failures(sites)[1]["client-1"]


def test_a_limit_needs_sub_models(sites):
    sites.join("client-0", "client-1")
    sites.join("client-2", config={"max-width": 0.5})
    with pytest.raises(InputError, match="too wide for client-2"):
        sites.serve()


def with_folders(sites, *classes):
    for name, held in zip(NAMES, classes, strict=True):
        shutil.rmtree(sites.root / "sites" / name)
        write_class_folders(sites.root / "sites" / name, held)
    sites.join(*NAMES)


def test_labels_follow_class_names_across_sites(sites):
    counts = {"benign": 10, "cyst": 10, "malignant": 10}
    with_folders(sites, counts, {"Benign ": 10, "cyst": 5}, {"malignant": 20})
    summary = sites.serve({"method": "fedavg", "rounds": 1})
    found = {one["name"]: one["samples"] for one in summary["classes"]}
    assert found == {"benign": 16, "cyst": 12, "malignant": 24}
    assert "client-1 lacks the classes malignant." in summary["notes"]


@pytest.mark.parametrize("odd", [{"benign": 5, "malignent": 5}, {"0": 5, "1": 5}])
def test_a_mismatch_of_classes_names_the_site(sites, odd):
    usual = {"benign": 5, "malignant": 5}
    with_folders(sites, usual, odd, usual)
    with pytest.raises(InputError, match=r"client-1 .*data\.classes"):
        sites.serve()
    assert not (sites.out / "config.toml").exists()


def test_a_site_runs_no_factory_that_it_has_not_named(sites):
    sites.join("client-0", config={"factories": ""})
    with pytest.raises(RunError, match=r"client-0 .*helpers:mlp.*--factory"):
        sites.serve()


def test_pooling_real_sites_is_refused(sites):
    sites.join(*NAMES)
    with pytest.raises(InputError, match="simulation only"):
        sites.serve({"method": "central"})


def test_fedfd_with_a_site_that_states_its_limit_equals_the_simulation(sites):
    changes = {"method": "heterofl+fedfd", "model.name": "convnet", "model.widths": [1.0, 0.5]}
    proxy = write_class_folders(sites.root / "proxy", {"any": 16})
    changes |= {"distill.proxy": str(proxy), "rounds": 2}
    sites.join("client-0", "client-1")
    sites.join("client-2", config={"max-width": 0.5})
    sites.serve(changes)
    quick_run(sites.root / "twin", SETTINGS | changes | {"model.limits": [1.0, 1.0, 0.5]})
    assert_same(weights(sites.out), weights(sites.root / "twin"))
    assert api.load_model(next((sites.root / "state" / "client-2").iterdir())).spec.width == 0.5


def test_a_secure_sum_crosses_the_wire(sites):
    changes = {"method": "lda", "rounds": 1, "lda.secure": True}
    sites.join(*NAMES)
    sites.serve(changes)
    quick_run(sites.root / "twin", SETTINGS | changes)
    assert_same(weights(sites.out), weights(sites.root / "twin"))


def test_a_diagnosis_on_sites_measures_as_in_simulation_and_shares_no_model(sites, tmp_path):
    sites.join(*NAMES)
    keywords = {"federation": sites.federation, "address": sites.address}
    real = api.diagnose(None, SETTINGS, out=tmp_path / "real", **keywords)
    simulated = api.diagnose(None, SETTINGS, out=tmp_path / "simulated", engine="inline")
    assert (real["measures"], real["recommended"]) == (
        simulated["measures"],
        simulated["recommended"],
    )
    assert [bool(one["findings"]["diagnostics"]["cka"]) for one in (real, simulated)] == [
        False,
        True,
    ]


def test_sites_start_from_weights_that_only_the_server_has(sites, tmp_path, monkeypatch):
    quick_run(tmp_path / "earlier", SETTINGS)
    changes = {"model.pretrained": tmp_path / "earlier"}
    quick_run(tmp_path / "simulated", SETTINGS | changes)
    readers, read = set(), pretrained.locate_weights
    monkeypatch.setattr(
        pretrained, "locate_weights", lambda path: readers.add(threading.get_ident()) or read(path)
    )
    sites.join(*NAMES)
    sites.serve(changes)
    assert_same(weights(sites.out), weights(tmp_path / "simulated"))
    assert readers == {threading.get_ident()}
