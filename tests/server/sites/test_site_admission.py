"""Who may join, and what the sites must agree on before a run starts."""

import shutil
import time
from dataclasses import replace

import pytest
from helpers import write_class_folders
from machines import wait_until
from threaded_sites import NAMES, failures

from fedmeadow.common.errors import InputError, RunError
from fedmeadow.deployment.connection import DisconnectedError
from fedmeadow.deployment.credentials import Bundle
from fedmeadow.deployment.direct.site import Connection
from fedmeadow.deployment.issuing import add_sites, create_federation, revoke_site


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
                stranger.attend(received.append, lambda: None, print)
        with pytest.raises(DisconnectedError, match="connected already"):
            own.attend(received.append, lambda: None, print)
        with pytest.raises(DisconnectedError):
            Connection(sites.address, own.name).attend(received.append, lambda: None, print)
        add_sites(sites.federation, ["late"])
        received.append(sites.connection("late").check()[0])

    sites.join(*NAMES)
    sites.serve({"rounds": 1}, on=knock)
    assert received == [f"{sites.address} admits late."]
    assert failures(sites) == [{}]


def test_a_revoked_site_is_dropped_in_mid_run(sites):
    def revoke(event):
        if event["event"] == "round" and event["round"] == 1:
            revoke_site(sites.federation, "client-2")
            time.sleep(0.6)  # longer than the server's pause between two looks at its sites
        if event["event"] == "round" and event["round"] == 2:
            revoked.exception(120)  # it learns why only from a server that is still there

    revoked = sites.join(*NAMES)
    sites.serve({"faults.allow-missing": True}, on=revoke)
    assert [list(failed) for failed in failures(sites)] == [[], ["client-2"], ["client-2"]]
    assert "revoked" in str(revoked.exception(10))
    assert not list((sites.root / "state" / "client-2").rglob("model.safetensors"))


def test_a_site_cannot_pass_as_another_and_the_wait_is_bounded(sites):
    def await_both(event):
        if event.get("text", "").startswith("Listening on"):  # before the wait begins
            wait_until(lambda: len(sites.admitted) == 2, "both sites")

    sites.join("client-0", config={"name": "client-2"})
    sites.join("client-1")
    with pytest.raises(RunError, match=r"Only 1 of 3.*key of client-0 calls itself client-2"):
        sites.serve({"faults.wait": 3}, on=await_both)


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
