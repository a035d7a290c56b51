"""Both kinds of deployment, as real processes with TLS and authentication."""

import http.client
import json
import ssl

import pytest
import tomli_w
from deployments import Direct, SuperLink
from helpers import assert_same, metrics
from machines import SERVER, Network, free_port, wait_until
from safetensors.numpy import load_file

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.deployment.credentials import create_federation
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

pytestmark = pytest.mark.processes
SETTINGS = {
    "method": "fedloge+fedpw+ccvr",
    "rounds": 2,
    "model.name": "convnet",
    "data.validation": 0.1,
    "partition.clients": 3,
    "partition.alpha": 0.5,
    "train.device": "cpu",
    "ccvr.samples": 100,
    "fedloge.steps": 100,
}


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
    for key in ("stages", "validation_accuracy", "classes"):
        assert real[key] == simulated[key]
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
def test_a_superlink_equals_the_simulation_and_refuses_strangers(root, simulation):
    with SuperLink(root, Network()) as deployment:
        own, other = (root / name / "sites" / "client-0" for name in ("federation", "other"))

        def stranger(name, file):
            command = [word.replace(str(own / file), str(other / file)) for word in genuine]
            return deployment.start(name, name, [*command, f"--port={free_port()}"])

        genuine = deployment.command("client-0")
        unregistered, deceived = stranger("key", "supernode.key"), stranger("ca", "ca.crt")
        for service in (unregistered, deceived):
            wait_until(lambda service=service: service.status is not None, "a refusal", 120)
        assert "Failed to activate SuperNode" in unregistered.output
        assert "CERTIFICATE_VERIFY_FAILED" in deceived.output
        assert_the_proxy_passes_no_code(deployment)

        assert_ends_like(simulation, deployment, deployment.submit())
        assert all(map(deployment.is_healthy, deployment.compose))

        deployment.call(
            SERVER, "fedmeadow", "federation", "revoke", root / "federation", "client-2"
        )
        assert "Registered: none. Removed: client-2." in deployment.register()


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
