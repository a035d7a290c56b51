"""A direct connection through what a hospital puts in its way."""

import pytest
from helpers import assert_same, quick_run, weights
from relay import Relay
from threaded_sites import NAMES, SETTINGS, failures

from fedmeadow.common.errors import InputError
from fedmeadow.deployment.credentials import ServerCredentials
from fedmeadow.deployment.direct.grid import listening
from fedmeadow.deployment.issuing import renew_server


def test_a_site_goes_through_a_proxy_or_names_its_refusal(sites, monkeypatch):
    renew_server(sites.federation, ["127.0.0.2"])
    sites.address = sites.address.replace("127.0.0.1", "127.0.0.2")
    credentials = ServerCredentials(sites.federation)
    with listening(sites.address, credentials, print), Relay(sites.address) as proxy:
        monkeypatch.setenv("https_proxy", f"http://me:secret@{proxy.address}")
        proxy.proxy_status = 200
        assert "admits" in sites.connection("client-0").check()[0]
        assert set(proxy.asked_for) == {sites.address}
        proxy.proxy_status = 407
        with pytest.raises(InputError, match=r"proxy refuses.*407") as refusal:
            sites.connection("client-0").check()
    assert "secret" not in str(refusal.value)


def test_check_reports_a_slow_link(sites):
    credentials = ServerCredentials(sites.federation)
    with listening(sites.address, credentials, print), Relay(sites.address) as relay:
        relay.rate, sites.routes["client-0"] = 200_000, relay.address
        assert "faults.deadline" in sites.connection("client-0").check()[-1]


def test_a_firewall_that_cuts_idle_links_changes_no_weight(sites):
    changes = {"rounds": 2, "faults.grace": 60}
    with Relay(sites.address) as relay:
        relay.idle_seconds, sites.routes["client-0"] = 3, relay.address

        def idle_after_round_1(event):
            if event["event"] == "round" and event["round"] == 1:
                sites.over.wait(4)

        sites.join(*NAMES)
        sites.serve(changes, on=idle_after_round_1)
    assert "client-0 is back." in sites.notes
    assert failures(sites) == [{}, {}]
    quick_run(sites.root / "twin", SETTINGS | changes)
    assert_same(weights(sites.out), weights(sites.root / "twin"))
