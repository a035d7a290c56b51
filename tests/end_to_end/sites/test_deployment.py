"""Each kind of deployment, as real processes with TLS and authentication."""

import http.client
import json
import ssl
from datetime import timedelta

import pytest
import secure_sites
import tomli_w
from deployments import BareSuperNodes, Direct, SuperLink
from flwr.supernode import node_auth_http_interceptor
from helpers import assert_same, metrics
from machines import SERVER, Network, wait_until
from relay import Relay
from safetensors.numpy import load_file

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.deployment.issuing import create_federation
from fedmeadow.deployment.join import check_link, choose_connection
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

pytestmark = pytest.mark.processes
SETTINGS = {
    "method": "fedloge+fedpw+ccvr",
    "rounds": 2,
    "model.name": "convnet",
    "data.image-size": 16,
    "data.validation": 0.1,
    "personal.mask": True,  # by default, dealt clients are masked and real sites are not
    "partition.clients": 3,
    "partition.alpha": 0.5,
    "train.device": "cpu",
    "ccvr.samples": 100,
    "fedloge.steps": 100,
}

VISIT = """
import pathlib, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

(pathlib.Path.home() / "imported").touch()
client = ClientApp()
server = ServerApp()

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 3:
        time.sleep(1)
    time.sleep(10)  # a site's trial of its key comes first
    for reply in grid.send_and_receive([Message(RecordDict(), node, "train") for node in nodes]):
        print(reply.error.reason, flush=True)
"""


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    out = tmp_path_factory.mktemp("simulation")
    api.run(None, SETTINGS, out=out, engine="inline")
    return out


@pytest.fixture
def root(tmp_path):
    write_sites(make_experiment(read_tables(None, SETTINGS)), tmp_path)
    create_federation(tmp_path / "other", ["127.0.0.1"], ["client-0"])
    return tmp_path


def assert_ends_like(simulation, deployment, run):
    wait_until(lambda: run.status is not None, "the run", 600)
    assert run.status == 0, deployment.logs()
    assert str(deployment.out) in run.output
    released = load_file(simulation / "model.safetensors")
    assert_same(load_file(deployment.out / "model.safetensors"), released)
    for site in deployment.sites:
        [folder] = deployment.home(site).glob(f"{site}/run-*")
        assert_same(load_file(folder / "model.safetensors"), released)
        twin = simulation / "clients" / site / "personal.safetensors"
        assert_same(load_file(folder / "personal.safetensors"), load_file(twin))
    assert not (deployment.out / "clients").exists()
    folders = (deployment.out, simulation)
    real, simulated = (json.loads((out / "summary.json").read_text()) for out in folders)
    for key in ("stages", "validation_accuracy"):
        assert real[key] == simulated[key]
    for one, twin in zip(real["classes"], simulated["classes"], strict=True):
        assert all(one[key] == twin[key] for key in ("name", "samples", "found", "predicted"))
        # A simulation scores all its clients' examples in one batch, which rounds differently.
        assert one["intervals"]["auroc"] == pytest.approx(twin["intervals"]["auroc"], abs=1e-3)
    real, simulated = ([(m["accuracy"], m["train_loss"]) for m in metrics(out)] for out in folders)
    assert real == simulated


def test_serve_and_join_equal_the_simulation(root, simulation):
    with Direct(root, Network()) as deployment:
        run = deployment.submit()
        assert_ends_like(simulation, deployment, run)
        for site in deployment.sites:
            wait_until(lambda site=site: deployment.services[site].status == 0, site, 30)
            assert "The models are in" in deployment.services[site].output


@pytest.mark.exhaustive
def test_joining_a_superlink_equals_the_simulation_though_a_link_breaks(root, simulation):
    deployment = SuperLink(root, Network())
    with Relay(deployment.address) as relay:
        relay.downloads_to_break, deployment.routes["client-1"] = 1, relay.address
        deployment.compose["client-0"]["command"] = deployment.compose["client-0"]["command"][:-1]
        with deployment:
            run = deployment.submit()
            assert_ends_like(simulation, deployment, run)
            assert relay.downloads_to_break == 0
            leaves, stays = deployment.services["client-0"], deployment.services["client-2"]
            wait_until(lambda: leaves.status == 0, "the site without --stay", 60)
            wait_until(lambda: stays.output.count("Connected to") == 2, "the site that stays", 60)
            assert "Round 2 of 2, training: sent model" in leaves.output
            assert deployment.is_healthy("superlink")
            assert deployment.is_healthy("proxy")
            assert_check_finds_what_would_stop_a_supernode(deployment)


def assert_check_finds_what_would_stop_a_supernode(deployment):
    def check(folder="federation", address=deployment.address):
        bundle = deployment.root / folder / "sites" / "client-0"
        return " ".join(check_link(choose_connection(bundle, None, None, False, address)))

    assert "admits client-0. The link uploads" in check()
    with pytest.raises(InputError, match="not from this bundle's authority"):
        check("other")
    with pytest.MonkeyPatch.context() as patch:
        true = node_auth_http_interceptor.now
        patch.setattr(node_auth_http_interceptor, "now", lambda: true() + timedelta(seconds=10))
        with pytest.raises(InputError, match=r"clock.*NTP"):
            check()
    with Relay(deployment.address) as proxy, pytest.MonkeyPatch.context() as patch:
        proxy.proxy_status = 200
        patch.setenv("https_proxy", f"http://me:secret@{proxy.address}")
        assert "admits" in check()
        assert proxy.asked_for == []  # loopback never goes through it
        with pytest.raises(InputError, match=rf"proxy refuses.*403.*http://{proxy.address}"):
            check(address="127.0.0.2:1")


@pytest.mark.exhaustive
def test_a_superlink_refuses_strangers_and_register_loses_no_key(root):
    with SuperLink(root, Network()) as deployment:
        own, other = (root / name / "sites" / "client-0" for name in ("federation", "other"))
        (other / "ca.crt").write_bytes((own / "ca.crt").read_bytes())
        stranger = choose_connection(other, None, None, False, deployment.address)
        assert "does not admit this site's key" in " ".join(check_link(stranger))
        assert_the_proxy_passes_no_code(deployment)

        def federation(*words):
            return deployment.call(SERVER, "fedmeadow", "federation", *words)

        wrong = federation("register", root / "other", "--superlink", "federation")
        assert (wrong.returncode, "--force" in wrong.stderr) == (2, True)
        members = (file := deployment.federation / "server" / "sites.json").read_bytes()
        federation("revoke", deployment.federation, "client-2")
        assert "Registered: none. Removed: client-2." in deployment.register()
        file.write_bytes(members)
        with pytest.raises(RuntimeError, match=r"key of client-2 before.*federation replace"):
            deployment.register()
        federation("replace", deployment.federation, "client-2")
        assert "Registered: client-2. Removed: none." in deployment.register()


@pytest.mark.exhaustive
def test_a_joined_site_runs_no_code_from_the_superlink(root):
    (app := root / "app").mkdir()
    (app / "visit.py").write_text(VISIT)
    components = {"serverapp": "visit:server", "clientapp": "visit:client"}
    flower = {"app": {"publisher": "me", "components": components}}
    project = {"project": {"name": "visit", "version": "1.0.0"}, "tool": {"flwr": flower}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    with SuperLink(root, Network()) as deployment:
        said = deployment.call(SERVER, "flwr", "run", app, "federation", "--stream")
        assert "runs only FedMeadow's client" in said.stdout + said.stderr
        assert [file.parent.name for file in root.glob("homes/*/imported")] == [SERVER]


@pytest.mark.exhaustive
def test_bare_supernodes_equal_the_simulation_though_a_message_is_lost(root, simulation):
    deployment = BareSuperNodes(root, Network())
    with Relay(deployment.address) as relay:
        relay.downloads_to_break, deployment.routes["client-1"] = 1, relay.address
        with deployment:
            assert_ends_like(simulation, deployment, run := deployment.submit())
            assert "client-1 is absent: a message was lost" in run.output


@pytest.mark.exhaustive
def test_a_stalled_upload_costs_only_its_own_update(root):
    tables = read_tables(root / "experiment.toml", {"faults.deadline": 40, "rounds": 5})
    (root / "experiment.toml").write_text(tomli_w.dumps(tables))
    deployment = SuperLink(root, Network())
    with Relay(deployment.address) as relay:
        relay.stalls_uploads, deployment.routes["client-0"] = True, relay.address
        with deployment:
            deployment.submit()

            def awaited():
                return (deployment.out / "config.toml").exists() and api.status(deployment.out)

            wait_until(lambda: (now := awaited()) and now["waiting_for"] == ["client-0"], "it")
            wait_until(deployment.rounds, "round 1", 150)
            assert deployment.rounds()[0]["failures"] == {"client-0": "no reply"}


def assert_the_proxy_passes_no_code(deployment):
    authority = deployment.federation / "server" / "ca.crt"
    config = deployment.federation / "flower" / "config.toml"
    link = {"address": deployment.address, "root-certificates": str(authority)}
    config.write_text(config.read_text() + tomli_w.dumps({"superlink": {"proxied": link}}))
    submitted = deployment.call(SERVER, "fedmeadow", "run", "--superlink", "proxied")
    assert submitted.returncode == 1
    assert "403" in submitted.stderr

    trust = ssl.create_default_context(cafile=authority)
    for path in ("control/x", "runtime/x", "fleet/../control/x", "fleet/%2e%2e/control/x"):
        connection = http.client.HTTPSConnection(deployment.address, context=trust)
        connection.request("POST", f"/v1/{path}")
        assert connection.getresponse().status == 403, path
        connection.close()


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["direct", "superlink"])
def test_secure_sums_give_the_plain_accuracy_though_a_site_is_killed(mode, tmp_path):
    (plain, _), (secure, rounds) = (
        secure_sites.run_with_a_death(tmp_path / str(secure), mode, {"privacy.secure": secure})
        for secure in (False, True)
    )
    assert [line["clients"] for line in rounds] == [4, 4, 3, 3]
    assert secure["accuracy"] == pytest.approx(plain["accuracy"], abs=0.005)
    assert plain["accuracy"] > 0.9
