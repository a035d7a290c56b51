"""A Ray cluster of two nodes that share a disk, but no process, no memory and no loopback."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from helpers import QUICK, as_flags, assert_same, weights
from machines import SERVER, Namespaces, Service, wait_until

from fedmeadow import api

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.processes,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip"),
]
SETTINGS = QUICK | {"method": "ditto+lda", "partition.clients": 6}
HEAD = f"{Namespaces.server_host}:6379"
# A node starts as `ray start` would start it, which would first look for a route to the internet.
# The head then runs each command that appears in its home folder.
NODE = """
import json, subprocess, sys, time
from pathlib import Path
from ray._private.node import Node
from ray._private.parameter import RayParams

address, head, temp = sys.argv[1:]
is_head = head.startswith(address + ":")
place = {"gcs_server_port": 6379, "include_dashboard": False} if is_head else {"gcs_address": head}
sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
node = Node(RayParams(node_ip_address=address, temp_dir=temp, **place, **sizes), head=is_head)
print("ready", flush=True)
order = Path("order.json")
while True:
    if order.exists():
        ended = subprocess.run(json.loads(order.read_text()), capture_output=True, text=True)
        order.write_text(json.dumps([ended.returncode, ended.stderr]))
        order.rename("ended.json")
    time.sleep(0.1)
"""


class Cluster:
    """Each node has its own /dev/shm, and its own disk at `local`."""

    def __init__(self, root, local, stack):
        self.root = root
        self.local = local
        self.network = Namespaces()
        stack.enter_context(self.network.built(["worker"]))
        self.nodes = {}
        for name, address in ((SERVER, Namespaces.server_host), ("worker", "10.77.0.2")):
            node = self.nodes[name] = self._start(name, address)
            stack.callback(node.stop)
            wait_until(lambda node=node: node.status or "ready" in node.output, name, 120)
            assert node.status is None, node.output

    def _start(self, name, address):
        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
        mounts = 'mount -t tmpfs none /dev/shm && mount -t tmpfs none "$0" && exec "$@"'
        node = [sys.executable, "-c", NODE, address, HEAD, self.local / "ray"]
        command = self.network.on(name, [*apart, mounts, self.local, *node])
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        shared = {"FEDMEADOW_CACHE": str(self.root / "cache"), "PYTHONPATH": path}
        return Service(command, self.root / name, restart=False, **shared)

    def submit(self, out, changes=None):
        program = str(Path(sys.executable).with_name("fedmeadow"))
        flags = as_flags(SETTINGS | (changes or {}))
        draft = self.root / "draft.json"
        draft.write_text(
            json.dumps([program, "run", "--ray-address", HEAD, "--out", str(out), *flags])
        )
        draft.rename(self.root / SERVER / "order.json")

    def result(self):
        ended = self.root / SERVER / "ended.json"
        wait_until(ended.exists, "the run", 300)
        status, said = json.loads(ended.read_text())
        ended.unlink()
        return status, said

    def is_training_at(self, name):
        """Whether one of the node's workers has loaded PyTorch."""
        for process in self.nodes[name].processes():
            with suppress(psutil.Error):
                if process.name().startswith("ray::") and "libtorch" in str(process.memory_maps()):
                    return True
        return False


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        local = stack.enter_context(tempfile.TemporaryDirectory(prefix="fm", dir="/tmp"))
        yield Cluster(tmp_path_factory.mktemp("cluster"), Path(local), stack)


def assert_as_inline(out, changes=None):
    twin = out.with_name("inline")
    api.run(None, SETTINGS | (changes or {}), out=twin, engine="inline")
    assert_same(weights(out), weights(twin))
    personal = [file.relative_to(twin) for file in twin.glob("clients/*/personal.safetensors")]
    assert len(personal) == 6
    for file in personal:
        assert (out / file).read_bytes() == (twin / file).read_bytes()


def test_the_weights_are_those_of_one_process(cluster, tmp_path):
    cluster.submit(tmp_path / "run")
    status, said = cluster.result()
    assert status == 0, said
    assert_as_inline(tmp_path / "run")


def test_a_folder_that_one_node_cannot_see_is_refused(cluster):
    # Without client state nothing would fail, and half of the personal models would be lost.
    cluster.submit(cluster.local / "run", {"method": "prior"})
    status, said = cluster.result()
    assert status == 2, said
    assert f"10.77.0.2 does not see {cluster.local}" in said


def test_both_nodes_train_and_the_run_outlives_one(cluster, tmp_path):
    longer = {"rounds": 40}
    cluster.submit(tmp_path / "run", longer)
    wait_until((tmp_path / "run" / "metrics.jsonl").exists, "a round", 120)
    wait_until((tmp_path / "run" / "metrics.jsonl").read_text, "a round", 120)
    assert all(map(cluster.is_training_at, cluster.nodes))
    cluster.nodes["worker"].stop()
    status, said = cluster.result()
    assert status == 0, said
    assert "A worker died" in said
    assert_as_inline(tmp_path / "run", longer)
