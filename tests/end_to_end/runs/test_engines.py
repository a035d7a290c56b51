"""The seams, with real Flower and Ray processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
import tomli_w
from flower_runs import flwr_run
from helpers import QUICK, metrics, repeatable
from machines import free_port

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.launch.environment import offline_environment
from fedmeadow.launch.ray_engine import kill_session

pytestmark = pytest.mark.processes
ROOT, BIN = Path(__file__).parents[3], Path(sys.executable).parent
PERSONAL = "clients/client-0/personal.safetensors"
MARK = "FEDMEADOW_TEST_MARK"
# BatchNorm, augmentation, sampling, client state, server state and a finish, at `auto` precision.
SETTINGS = {
    "method": "fedloge+fedpw+ccvr",
    "rounds": 6,
    "model.name": "convnet",
    "data.image-size": 16,
    "data.augment": "crop-flip",
    "partition.clients": 6,
    "train.fraction": 0.7,
    "train.device": "cpu",
    "ccvr.samples": 100,
    "fedloge.steps": 100,
}
# Loaded by every Python process of a run: it records and refuses any use of another host.
GUARD = """
import os, sys
def guard(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0"):
        open(os.path.join(os.path.dirname(__file__), "outbound"), "a").write(f"{host}\\n")
        raise OSError("outbound call refused")
sys.addaudithook(guard)
open(os.path.join(os.path.dirname(__file__), "guarded"), "a").write("process\\n")
"""
# Holds each process of a run at its second round, so that no run ends before it is interrupted.
HOLD = """
import os, sys, time
rounds = 0
def hold(event, args):
    global rounds
    if event == "open" and str(args[0]).endswith("metrics.jsonl") and args[2] & os.O_APPEND:
        rounds += 1
        while rounds > 1 and os.path.exists(__file__):
            time.sleep(0.05)
sys.addaudithook(hold)
"""
# A worker dies while it loads its data, and another while it writes a personal model.
DIE = """
import os, sys
def die(event, args):
    for mark in ("site_info.", "personal.safetensors") if event == "open" else ():
        once = os.path.join(os.path.dirname(__file__), mark + "pending")
        in_worker = sys.argv[0].endswith("default_worker.py")
        if in_worker and mark in os.path.basename(str(args[0])) and os.path.exists(once):
            os.unlink(once)
            os._exit(1)
sys.addaudithook(die)
"""


@pytest.fixture
def hold(tmp_path_factory, monkeypatch):
    """Runs go on once this file is removed."""
    file = tmp_path_factory.mktemp("hold") / "sitecustomize.py"
    file.write_text(HOLD)
    monkeypatch.setenv("PYTHONPATH", str(file.parent), prepend=os.pathsep)
    return file


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    file = tmp_path_factory.mktemp("experiment") / "experiment.toml"
    file.write_text(tomli_w.dumps(read_tables(None, SETTINGS)))
    return file


@pytest.fixture(scope="module")
def inline(experiment):
    api.run(experiment, out=experiment.parent / "inline", engine="inline")
    return experiment.parent / "inline"


def assert_same_run(folder, inline):
    for name in ("model.safetensors", "config.toml", PERSONAL):
        assert (folder / name).read_bytes() == (inline / name).read_bytes(), name
    summaries = [json.loads((run / "summary.json").read_text()) for run in (folder, inline)]
    assert summaries[0] == repeatable(summaries[1])
    lines = [[line | {"seconds": 0} for line in metrics(run)] for run in (folder, inline)]
    assert lines[0] == lines[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.append(process)
    return found


@contextmanager
def running(*arguments, **environment):
    """The command, with a function that lists the processes it has started and still has."""
    mark = uuid4().hex
    # Ray's workers retitle themselves over their environment unless told not to.
    variables = os.environ | environment | {MARK: mark, "SPT_NOENV": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / "fedmeadow", "run", *arguments], env=variables, **pipes) as run:
        try:
            yield run, lambda: marked(mark)
        finally:
            for process in marked(mark):
                with suppress(psutil.Error):
                    process.kill()


def title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def await_round(run, number):
    assert any(line.startswith(f"round {number}/") for line in run.stderr)


def test_ray_equals_inline_calls_no_other_host_and_leaves_nothing(tmp_path, experiment, inline):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    arguments = (experiment, "--out", tmp_path / "ray", "--workers", "2")
    with running(*arguments, PYTHONPATH=str(tmp_path)) as (run, processes):
        output, progress = run.communicate(timeout=300)
        assert run.returncode == 0, progress
        assert processes() == []
    assert "accuracy after ccvr" in output
    assert_same_run(tmp_path / "ray", inline)
    assert len((tmp_path / "guarded").read_text().split()) >= 5
    assert not (tmp_path / "outbound").exists()


@pytest.mark.usefixtures("hold")
@pytest.mark.exhaustive
def test_a_run_survives_sigkill_then_ctrl_c_then_a_crashed_engine(tmp_path, experiment, inline):
    def status():
        return json.loads((tmp_path / "summary.json").read_text())["status"]

    with running(experiment, "--out", tmp_path, "--workers", "2") as (run, processes):
        await_round(run, 1)
        assert len(processes()) > 4
        run.kill()
        wait_until(lambda: not processes(), 30)
    assert not (tmp_path / "summary.json").exists()
    assert len(metrics(tmp_path)) == 1

    resume = ("--out", tmp_path, "--resume", "--workers", "1")
    with running(*resume) as (run, processes):
        await_round(run, len(metrics(tmp_path)) + 1)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
        assert (processes(), status()) == ([], "interrupted")
        assert "Traceback" not in run.stderr.read()

    with running(*resume) as (run, processes):
        await_round(run, len(metrics(tmp_path)) + 1)
        [engine] = psutil.Process(run.pid).children()
        engine.kill()
        assert run.wait(60) == 1
        assert (processes(), status()) == ([], "failed")

    api.run(out=tmp_path, resume=True, engine="inline")
    assert_same_run(tmp_path, inline)


@pytest.mark.exhaustive
def test_a_dead_worker_spoils_no_round(tmp_path, experiment, inline, hold):
    with running(experiment, "--out", tmp_path, "--workers", "2") as (run, processes):
        await_round(run, 1)
        next(p for p in processes() if "ClientAppActor" in title(p)).kill()
        hold.unlink()
        progress = run.stderr.read()
        assert (run.wait(60), processes()) == (0, []), progress
    assert "A worker died" in progress
    assert_same_run(tmp_path, inline)


@pytest.mark.exhaustive
def test_a_worker_may_die_before_round_1_and_in_the_release(tmp_path, experiment, inline):
    (tmp_path / "sitecustomize.py").write_text(DIE)
    for mark in ("site_info.", "personal.safetensors"):
        (tmp_path / f"{mark}pending").touch()
    arguments = (experiment, "--out", tmp_path / "ray", "--workers", "1")
    with running(*arguments, PYTHONPATH=str(tmp_path)) as (run, _):
        _, progress = run.communicate(timeout=400)
    assert (run.returncode, progress.count("A worker died")) == (0, 2), progress
    assert_same_run(tmp_path / "ray", inline)


@pytest.mark.exhaustive
def test_a_run_that_fails_on_ray_exits_with_one(tmp_path, experiment):
    with running(experiment, "--out", tmp_path, "--set", "train.lr=1e30") as (run, processes):
        _, progress = run.communicate(timeout=300)
        assert (run.returncode, processes()) == (1, [])
    assert "No usable reply to round" in progress
    assert "Traceback" not in progress


def test_flwr_run_in_the_root_equals_inline(tmp_path, experiment, inline):
    other = tmp_path / "other.toml"
    tables = tomllib.loads(experiment.read_text())
    other.write_text(tomli_w.dumps(tables | {"rounds": 9, "method": "fedpw"}))
    keys = f'rounds={tables["rounds"]} method="{tables["method"]}" model.widths="[1.0]"'
    output = flwr_run(tmp_path, ROOT, f'experiment="{other}" out="{tmp_path / "run"}" {keys}')
    assert "after ccvr" in output, output
    assert_same_run(tmp_path / "run", inline)


@pytest.mark.exhaustive
def test_a_comparison_starts_ray_once_and_sums_on_its_nodes_exactly(tmp_path):
    engines = set()

    def watch(event):
        if event["event"] == "round":
            children = psutil.Process().children()
            engines.update(p.pid for p in children if "ray_child" in title(p))

    settings = {"methods": ["fedavg", "fedprox+lda"], "seeds": 2}
    changes = QUICK | {"partition.clients": 8}
    on_ray = api.compare(None, changes, out=tmp_path / "a", workers=2, report=watch, **settings)
    assert on_ray == api.compare(None, changes, out=tmp_path / "b", engine="inline", **settings)
    [engine] = engines
    assert not psutil.pid_exists(engine)
    model = "fedprox+lda/seed-1/model.safetensors"
    assert (tmp_path / "a" / model).read_bytes() == (tmp_path / "b" / model).read_bytes()


# `ray start` adds a second node only outside the mode that keeps Ray on loopback.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
nodes = [cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2)]
raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
print("ready", cluster.address, *raylets, flush=True)
sys.stdin.read()
"""


@pytest.mark.exhaustive
def test_a_run_joins_a_cluster_of_two_nodes_and_leaves_it_running(tmp_path, experiment, inline):
    busy = set()

    def watch(_event):
        for raylet in raylets:
            for worker in raylet.children():
                with suppress(psutil.Error):
                    if any("libtorch" in one.path for one in worker.memory_maps()):
                        busy.add(raylet)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory(prefix="fm", dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = offline_environment(Path(home)) | {"RAY_TMPDIR": home}
        command = [sys.executable, "-c", TWO_NODES]
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as cluster:
            try:
                _, address, *ids = next(s for s in cluster.stdout if s.startswith("ready")).split()
                raylets = [psutil.Process(int(pid)) for pid in ids]
                api.run(experiment, out=tmp_path, ray_address=address, report=watch)
                assert psutil.STATUS_ZOMBIE not in [raylet.status() for raylet in raylets]
            finally:
                kill_session(cluster.pid)
    assert len(busy) == 2
    assert_same_run(tmp_path, inline)


@pytest.mark.exhaustive
def test_a_cluster_that_is_not_there_is_named(tmp_path):
    with pytest.raises(api.InputError, match="Cannot use the Ray cluster"):
        api.run(None, QUICK, out=tmp_path, ray_address=f"127.0.0.1:{free_port()}")


@pytest.mark.exhaustive
def test_secure_sums_on_ray_equal_inline_and_a_budget_is_spent_once(tmp_path):
    secure = SETTINGS | {"method": "fedavg+ccvr", "rounds": 2, "privacy.secure": True}
    for engine in ("inline", "ray"):
        api.run(None, secure, out=tmp_path / engine, engine=engine)
    inline, ray = ((tmp_path / e / "model.safetensors").read_bytes() for e in ("inline", "ray"))
    assert inline == ray
    private = secure | {"method": "fedavg+lda", "train.fraction": 1.0, "privacy.epsilon": 3.0}
    api.run(None, private, out=tmp_path / "private", workers=2)
    ledgers = (tmp_path / "private").glob("clients/*/privacy-ledger.json")
    spent = [json.loads(file.read_text())["runs"]["simulation"]["epsilon"] for file in ledgers]
    assert spent == pytest.approx([3] * 6, abs=0.01)
