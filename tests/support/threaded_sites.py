"""A federation over real gRPC and TLS, with the sites as threads."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.app import Context, RecordDict
from helpers import QUICK, metrics
from machines import free_port

from fedmeadow import api
from fedmeadow.client.app import app as client_app
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.packing import unpack
from fedmeadow.deployment.connection import DisconnectedError
from fedmeadow.deployment.issuing import create_federation
from fedmeadow.deployment.join import choose_connection
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

NAMES = ["client-0", "client-1", "client-2"]
SETTINGS = QUICK | {"method": "fedloge+ccvr", "partition.clients": 3, "faults.grace": 0.5}
ONE_AT_A_TIME = threading.Lock()  # the sites share PyTorch's global state


class Crash(BaseException):
    """The site's process dies."""


@cache
def _rehearsal():
    """The sites' files, written once. Each test gets a copy, which it may change."""
    folder = TemporaryDirectory()
    write_sites(make_experiment(read_tables(None, SETTINGS)), Path(folder.name))
    return folder


class Sites:
    def __init__(self, root):
        self.root, self.address = root, f"127.0.0.1:{free_port()}"
        self.federation, self.out = root / "federation", root / "run"
        self.notes, self.pool, self.over = [], ThreadPoolExecutor(8), threading.Event()
        self.admitted, self.data = set(), {name: root / "sites" / name for name in NAMES}
        self.configs = {}
        self.routes = {}  # another address, for some sites
        shutil.copytree(_rehearsal().name, root, dirs_exist_ok=True)
        create_federation(self.federation, ["127.0.0.1"], NAMES)

    def connection(self, name):
        address = self.routes.get(name, self.address)
        return choose_connection(self.federation / "sites" / name, address, None, False)

    def join(
        self, *names, meddle=None, hear=None, returns=True, once=False, stay=False, config=None
    ):
        """`meddle(round, reply)` sees each reply to a training message before it is sent.

        `hear(kind)` comes before any message is answered. With `once`, the site leaves with the
        server, and with `stay` it serves run after run.
        """
        for name in names:
            own = {"name": name, "data": str(self.data[name])}
            own |= {"state": str(self.root / "state")} | (config or {})
            self.configs[name] = own
            joined = self.pool.submit(self._attend, name, own, meddle, hear, returns, once, stay)
        return joined

    def serve(self, changes=None, on=None, **keywords):
        def report(event):
            self.notes.append(event.get("text", ""))
            if on:
                on(event)

        keywords |= {"out": self.out, "federation": self.federation, "address": self.address}
        return api.serve(None, SETTINGS | (changes or {}), report=report, **keywords)

    def _attend(self, name, config, meddle, hear, returns, once, stay):
        def answer(message):
            if hear:
                hear(message.metadata.message_type)
            with ONE_AT_A_TIME:
                reply = client_app(message, Context(1, 0, config, RecordDict(), {}))
            if meddle and message.metadata.message_type == "train":
                meddle(unpack(message.content)[name][wire.CONFIG][wire.ROUND], reply)
            return reply

        connection = self.connection(name)
        while not self.over.wait(0.05):
            try:
                with suppress(DisconnectedError):
                    connection.attend(answer, lambda: self.admitted.add(name), print)
                    if not stay:
                        return None
                if once and name in self.admitted:
                    return None
            except Crash:
                if not returns:
                    return None


@contextmanager
def running_sites(root):
    sites = Sites(root)
    try:
        yield sites
    finally:
        sites.over.set()
        sites.pool.shutdown()


def failures(sites):
    return [line["failures"] for line in metrics(sites.out)]
