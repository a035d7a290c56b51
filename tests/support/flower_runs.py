"""Flower's own programs, on this machine's loopback and with every outside call switched off."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from machines import free_port, wait_until

from fedmeadow.launch.environment import offline_environment
from fedmeadow.launch.ray_engine import kill_session

BIN = Path(sys.executable).parent


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, **options):
    """Start a process, and afterwards end it with all that it has started."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        kill_session(process.pid)
        process.wait()


def flwr_run(tmp_path, app, run_config, nodes=3, simulated=True):
    """Return the output of `flwr run` on a SuperLink of our own, which simulates or has nodes."""
    port, environment = free_port(), offline_environment(tmp_path)
    environment["PATH"] = f"{BIN}{os.pathsep}{environment['PATH']}"
    (tmp_path / "flwr").mkdir()
    (tmp_path / "flwr" / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "127.0.0.1:{port}"\n'
        "insecure = true\n"
    )
    superlink = [BIN / "flower-superlink", "--insecure", "--port", str(port)]
    submit = [BIN / "flwr", "run", ".", "--stream", "--run-config", run_config]
    if simulated:
        superlink.append("--simulation")
        submit += ["--federation-config", f"num-supernodes={nodes} client-resources-num-cpus=1"]
    with ExitStack() as processes:
        processes.enter_context(running(superlink, env=environment, cwd=tmp_path))
        wait_until(lambda: listening(port), "the SuperLink")
        for number in range(0 if simulated else nodes):
            supernode = [
                *(BIN / "flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port}"),
                *("--port", str(free_port())),
                *("--node-config", f"partition-id={number} num-partitions={nodes}"),
            ]
            home = {"FLWR_HOME": str(tmp_path / f"node-{number}")}
            processes.enter_context(running(supernode, env=environment | home, cwd=tmp_path))
        submitted = subprocess.run(
            submit, cwd=app, env=environment, capture_output=True, text=True, timeout=1500
        )
    return submitted.stdout + submitted.stderr
