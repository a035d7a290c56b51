"""Stand-ins for separate machines: supervised processes, on loopback or in network namespaces."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

import psutil

from fedmeadow.common.cache_folder import CACHE_VARIABLE
from fedmeadow.launch.environment import offline_environment

SERVER = "server"
# Below the ports that the kernel hands out, and apart from those of other test processes.
_PORTS = count(20_000 + os.getpid() % 120 * 100)
Command = Sequence[str | Path]


class Network:
    """Every machine is this one."""

    server_host = "127.0.0.1"

    def on(self, machine: str, command: Command) -> list[str]:
        return list(map(str, command))

    def enter(self, machine: str) -> None:
        """Move the calling thread there."""


class Namespaces(Network):
    """Each site has one link, to a bridge on the server. No route leads anywhere else."""

    server_host = "10.77.0.1"

    def __init__(self) -> None:
        self._prefix = f"fedmeadow-{uuid4().hex[:6]}-"

    def on(self, machine: str, command: Command) -> list[str]:
        return ["ip", "netns", "exec", self._prefix + machine, *map(str, command)]

    def enter(self, machine: str) -> None:
        with Path("/run/netns", self._prefix + machine).open("rb") as space:
            if ctypes.CDLL(None).setns(space.fileno(), 0):
                raise OSError(f"Cannot enter the namespace of {machine}.")

    def set_link(self, site: str, up: bool) -> None:
        """Packets vanish without an answer, as on a cut cable."""
        self._ip(SERVER, f"link set {site} {'up' if up else 'down'}")

    @contextmanager
    def built(self, sites: Sequence[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for machine in (SERVER, *sites):
                subprocess.run(["ip", "netns", "add", self._prefix + machine], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + machine])
                self._ip(machine, "link set lo up")
            self._ip(SERVER, "link add hub type bridge", "link set hub up")
            self._ip(SERVER, f"address add {self.server_host}/24 dev hub")
            for number, site in enumerate(sites, start=2):
                peer = f"peer name uplink netns {self._prefix}{site}"
                self._ip(SERVER, f"link add {site} type veth {peer}", f"link set {site} master hub")
                self._ip(site, f"address add 10.77.0.{number}/24 dev uplink", "link set uplink up")
                self.set_link(site, up=True)
            yield

    def _ip(self, machine: str, *commands: str) -> None:
        for command in commands:
            subprocess.run(["ip", "-n", self._prefix + machine, *command.split()], check=True)


class Service:
    """A process with its own home folder and log. It can be restarted when it fails."""

    def __init__(self, command: list[str], home: Path, restart: bool, **variables: str) -> None:
        self._command = command
        self._home = home
        self._environment = private_environment(home) | variables
        self._log = home / "log.txt"
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._start()
        if restart:
            threading.Thread(target=self._supervise, daemon=True).start()

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        """With everything that it started, as when the power fails."""
        with self._lock:
            self._kill()

    def stop(self) -> None:
        self._stopped.set()
        self.kill()

    def processes(self) -> list[psutil.Process]:
        """Also by their home, since the children of a process that has died are nobody's."""
        family = [p for p in psutil.process_iter() if _home_of(p) == str(self._home)]
        if self.status is None:
            leader = psutil.Process(self._process.pid)
            family += [leader, *leader.children(recursive=True)]
        return family

    def _kill(self) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()

    def _start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._home, env=self._environment, stdout=log, stderr=log
            )

    def _supervise(self) -> None:
        while not self._stopped.wait(3):
            with self._lock:
                if self.status and not self._stopped.is_set():
                    self._kill()
                    self._start()


def private_environment(home: Path) -> dict[str, str]:
    """Return an offline environment with a home folder and a cache of its own."""
    home.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    changes = {"PATH": path, CACHE_VARIABLE: str(home / "cache"), "PYTHONUNBUFFERED": "1"}
    return offline_environment(home) | changes


def free_port() -> int:
    """Return a port on which nothing listens, and which no earlier call has returned."""
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition: Callable[[], object], what: str, seconds: float = 300) -> None:
    """Wait for a condition, or raise TimeoutError that says `what` was awaited."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.1)


def _home_of(process: psutil.Process) -> str | None:
    try:
        return process.environ().get("HOME")
    except psutil.Error:
        return None
