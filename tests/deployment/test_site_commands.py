"""What an operator and a site type before a run."""

import json
import stat

import pytest
from helpers import write_class_folders
from machines import free_port
from typer.testing import CliRunner

from fedmeadow.cli.main import app


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def federation(tmp_path):
    made = invoke("federation", "create", tmp_path / "f", "--host", "fl.example", "--sites", "a, b")
    assert made.exit_code == 0
    return tmp_path / "f"


def test_a_bundle_holds_one_sites_secrets_and_the_server_none_of_them(federation):
    bundles = {name: federation / "sites" / name for name in "ab"}
    tokens = [json.loads((own / "site.json").read_text())["token"] for own in bundles.values()]
    assert len(set(tokens)) == 2
    kept = "".join(file.read_text() for file in (federation / "server").iterdir())
    assert not any(token in kept for token in tokens)
    assert kept.count("BEGIN PRIVATE KEY") == 1
    for secret in ("server/server.key", "sites/a/site.json", "sites/a/supernode.key"):
        assert stat.S_IMODE((federation / secret).stat().st_mode) == 0o600


def test_add_never_overwrites_a_sites_keys(federation):
    before = (key := federation / "sites" / "a" / "supernode.key").read_bytes()
    assert invoke("federation", "add", federation, "A").exit_code == 2
    assert invoke("federation", "revoke", federation, "a").exit_code == 0
    assert invoke("federation", "add", federation, "a").exit_code == 0
    assert key.read_bytes() != before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("federation create F --host h --sites c", "is not empty"),
        ("federation create F/new --host h:80 --sites c", "Give no port"),
        ("federation add F ../c", "cannot name a site"),
        ("federation revoke F c", "has no site 'c'"),
        ("federation replace F c", "has no site 'c'"),
        ("federation renew F --host h:80", "Give no port"),
        ("join --data digits --bundle F/sites/a --superlink https://h", "HOST:PORT"),
        ("join --data digits --bundle F/sites/a --methods ccrv", "Did you mean 'ccvr'"),
        ("compare --methods fedavg --insecure --engine inline", "Choose one"),
        ("status F", "holds no run"),
        ("serve --out F/run", "--insecure"),
        ("serve --out F/run --federation F", "has only 2"),
        ("join --data digits --server 127.0.0.1:1 --name a", "--insecure"),
        ("join --data digits --bundle F", "site.json does not exist"),
        ("check --data F/nowhere", "nowhere"),
        ("run --superlink nowhere", "nowhere"),
    ],
)
def test_bad_input_is_named(federation, words, message):
    result = invoke(*(word.replace("F", str(federation)) for word in words.split()))
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_site_checks_its_data_and_its_connection(federation, tmp_path):
    data = write_class_folders(tmp_path / "data", {"cat": 5, "dog": 5})
    link = ("--bundle", federation / "sites" / "a", "--server", f"127.0.0.1:{free_port()}")
    result = invoke("check", "--data", data, *link)
    assert "8 training, 2 test" in result.stdout
    assert "cat (4/1), dog (4/1)" in result.stdout
    assert "none, such as patients" in result.stdout
    assert (result.exit_code, "No connection" in result.stderr) == (1, True)
    (data / "cat" / "0.png").write_bytes(b"cut short")
    assert "0.png" in invoke("check", "--data", data).stderr


def test_partition_never_overwrites(tmp_path):
    words = ("partition", "--set", "partition.clients=2", "--out", tmp_path)
    assert [invoke(*words).exit_code for _ in range(2)] == [0, 2]
    assert sorted(site.name for site in (tmp_path / "sites").iterdir()) == ["client-0", "client-1"]
