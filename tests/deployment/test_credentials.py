"""Credentials over the years: renewing, replacing, expiring, and files that are damaged."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest

from fedmeadow.common.errors import InputError
from fedmeadow.deployment import certificates, issuing
from fedmeadow.deployment.credentials import ServerCredentials
from fedmeadow.deployment.direct.grid import listening


@contextmanager
def server(sites):
    with listening(sites.address, ServerCredentials(sites.federation, sites.notes.append), print):
        yield


def test_bundles_outlive_a_new_certificate_and_host_name(sites):
    before = (file := sites.federation / "server" / "server.pem").read_bytes()
    sites.address = sites.address.replace("127.0.0.1", "127.0.0.2")
    with server(sites), pytest.raises(InputError, match="not for that host name"):
        sites.connection("client-0").check()
    issuing.renew_server(sites.federation, ["127.0.0.2"])
    assert "127.0.0.2" in issuing.renew_server(sites.federation, []).hosts
    assert file.read_bytes() != before
    with server(sites):
        assert "admits client-0" in sites.connection("client-0").check()[0]


def test_without_the_authoritys_key_sites_need_only_a_public_file(sites):
    shutil.rmtree(sites.federation / "authority")  # as a release made it
    old = sites.connection("client-0")
    with pytest.raises(InputError, match="--new-authority"):
        issuing.renew_server(sites.federation, [])
    updated = replace(old, authority=issuing.add_authority(sites.federation).read_bytes())
    with server(sites):
        assert old.check()[0] == updated.check()[0]
    issuing.renew_server(sites.federation, [])
    with server(sites):
        assert "admits" in updated.check()[0]
        with pytest.raises(InputError, match="not from this bundle's authority"):
            old.check()


def test_a_replaced_key_shuts_out_the_old_bundle_alone(sites):
    old = sites.connection("client-0")
    with server(sites):
        issuing.replace_site(sites.federation, "client-0")
        with pytest.raises(InputError, match="token is wrong"):
            old.check()
        for name in ("client-0", "client-1"):
            assert f"admits {name}" in sites.connection(name).check()[0]


def test_both_sides_are_warned_before_the_certificate_expires_and_told_after(sites, monkeypatch):
    monkeypatch.setattr(certificates, "VALID_DAYS", 30)
    issuing.renew_server(sites.federation, [])
    ServerCredentials(sites.federation, sites.notes.append).check_certificate()
    with server(sites):
        assert sites.connection("client-0").check()[1] == sites.notes[0]
    assert "federation renew" in sites.notes[0]

    monkeypatch.setattr(certificates, "VALID_DAYS", -1)
    issuing.renew_server(sites.federation, [])
    with pytest.raises(InputError, match=r"server\.pem expired on"):
        sites.serve()
    with server(sites), pytest.raises(InputError, match="has expired"):
        sites.connection("client-0").check()


def test_a_key_of_another_certificate_is_named(sites):
    shutil.copy(sites.federation / "authority/ca.key", sites.federation / "server/server.key")
    with pytest.raises(InputError, match=r"server\.key is not the key of"):
        sites.serve()


def test_a_damaged_list_of_sites_is_named_and_the_last_good_one_holds(sites):
    file = sites.federation / "server" / "sites.json"
    with server(sites):
        file.write_bytes(file.read_bytes()[:-2])
        assert "admits" in sites.connection("client-0").check()[0]
    assert [note.startswith(f"{file} is damaged") for note in sites.notes] == [True]
