"""The three kinds of deployment as local processes, with TLS and authentication.

`root` stands for deploy/, and holds what `fedmeadow partition` wrote. The SuperLink, its proxy and
its sites run the commands of deploy/compose.yaml, with paths, hosts and ports translated.
"""

import json
import re
import subprocess
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self

import yaml
from machines import (
    SERVER,
    Command,
    Network,
    Service,
    free_port,
    private_environment,
    wait_until,
)

from fedmeadow.deployment.issuing import create_federation

DEPLOY = Path(__file__).parent.parent / "deploy"


class Deployment(AbstractContextManager["Deployment"]):
    """The processes of a federation, which run while its context lasts."""

    address: str  # that sites reach

    def __init__(self, root: Path, network: Network, restart: bool = False) -> None:
        self.routes: dict[str, str] = {}  # another address, for some sites
        self.root = root
        self.network = network
        self._restart = restart
        self.sites = sorted(folder.name for folder in (root / "sites").iterdir())
        self.federation = root / "federation"
        self.out = root / "runs" / "run"
        self.services: dict[str, Service] = {}
        create_federation(self.federation, [network.server_host], self.sites)

    def __enter__(self) -> Self:
        try:
            self._bring_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for service in self.services.values():
            service.stop()

    def submit(self) -> Service:
        """Start the command that reports on the run, and ends with it."""
        raise NotImplementedError

    def _bring_up(self) -> None:
        raise NotImplementedError

    def start(self, name: str, machine: str, command: Command, **variables: str) -> Service:
        placed = self.network.on(machine, command)
        home = self.home(name)
        restart = self._restart and name != "operator"
        self.services[name] = Service(placed, home, restart, **variables)
        return self.services[name]

    def call(self, machine: str, *command: str | Path) -> subprocess.CompletedProcess[str]:
        environment = private_environment(self.home("shell")) | self._operator
        placed = self.network.on(machine, command)
        return subprocess.run(placed, env=environment, capture_output=True, text=True, timeout=120)

    def home(self, name: str) -> Path:
        return self.root / "homes" / name

    def rounds(self) -> list[dict[str, Any]]:
        file = self.out / "metrics.jsonl"
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def logs(self) -> str:
        return "".join(
            f"\n== {name}\n{service.output[-3000:]}" for name, service in self.services.items()
        )

    @property
    def _operator(self) -> dict[str, str]:
        return {"FLWR_HOME": str(self.federation / "flower")}


class Direct(Deployment):
    """`fedmeadow serve`, with a `fedmeadow join` at each site."""

    def __init__(self, root: Path, network: Network, restart: bool = False) -> None:
        super().__init__(root, network, restart)
        self.address = f"{network.server_host}:{free_port()}"

    def submit(self) -> Service:
        serve: Command = (
            *("fedmeadow", "serve", self.root / "experiment.toml", "--out", self.out, "--resume"),
            *("--federation", self.federation, "--address", self.address),
        )
        return self.start(SERVER, SERVER, serve)

    def _bring_up(self) -> None:
        for site in self.sites:
            join: list[str | Path] = ["fedmeadow", "join", "--data", self.root / "sites" / site]
            join += ["--bundle", self.federation / "sites" / site, "--state", self.home(site)]
            join += ["--server", self.routes.get(site, self.address)]
            self.start(site, site, join)


class SuperLink(Deployment):
    """A SuperLink behind nginx, with a `fedmeadow join` at each site."""

    def __init__(self, root: Path, network: Network, restart: bool = False) -> None:
        super().__init__(root, network, restart)
        self.compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
        for site in set(self.sites) - self.compose.keys():  # the file has only three
            first = json.dumps(self.compose["client-0"])
            self.compose[site] = json.loads(first.replace("client-0", site))
        self._ports = {str(port): str(free_port()) for port in (8000, 8443)}
        self.address = f"{network.server_host}:{self._ports['8443']}"
        connection = self.federation / "flower" / "config.toml"
        connection.write_text(connection.read_text().replace(":8000", f":{self._ports['8000']}"))

    def submit(self) -> Service:
        run: Command = (
            *("fedmeadow", "run", self.root / "experiment.toml", "--out", self.out),
            *("--superlink", "federation"),
        )
        return self.start("operator", SERVER, run, **self._operator)

    def command(self, service: str) -> list[str]:
        words = [self._translate(service, word) for word in self.compose[service]["command"]]
        return [
            word.replace(self.address, self.routes.get(service, self.address)) for word in words
        ]

    def is_healthy(self, service: str) -> bool:
        _, *check = self.compose[service]["healthcheck"]["test"]
        words = [self._translate(service, word) for word in check]
        if service == "proxy":
            words = [word.replace("127.0.0.1", self.network.server_host) for word in words]
        return not self.call(SERVER, *words).returncode

    def register(self) -> str:
        command: Command = ("fedmeadow", "federation", "register", self.federation)
        done = self.call(SERVER, *command, "--superlink", "federation")
        if done.returncode:
            raise RuntimeError(done.stderr + self.logs())
        return done.stdout

    def _bring_up(self) -> None:
        config = self._translate("proxy", (DEPLOY / "nginx.conf").read_text())
        (self.root / "nginx.conf").write_text(config)
        for name, service in ((SERVER, "superlink"), ("proxy", "proxy")):
            variables = self.compose[service]["environment"]
            self.start(name, SERVER, self.command(service), **variables)
            wait_until(partial(self.is_healthy, service), f"the {service}")
        self.register()
        for site in self.sites:
            self.start(site, site, self.command(site))

    def _translate(self, service: str, text: str) -> str:
        host = self.network.server_host
        words = self._ports | {
            "0.0.0.0": host if service == "proxy" else "127.0.0.1",
            "superlink:": "127.0.0.1:",
            "proxy:": f"{host}:",
        }
        for volume in self.compose[service]["volumes"]:
            source, target, *_ = volume.replace("${FEDMEADOW_DIR:-.}", ".").split(":")
            home = self.home(SERVER if source == "superlink" else source)
            words[target] = str(self.root / source if source.startswith(".") else home)
        return re.sub("|".join(map(re.escape, words)), lambda found: words[found[0]], text)


class BareSuperNodes(SuperLink):
    """A SuperLink behind nginx, with a stock `flower-supernode` at each site."""

    def command(self, service: str) -> list[str]:
        if service not in self.sites:
            return super().command(service)
        bundle = self.federation / "sites" / service
        data = self.root / "sites" / service
        return [
            *("flower-supernode", f"--superlink={self.routes.get(service, self.address)}"),
            *(f"--port={free_port()}", f"--root-certificates={bundle / 'ca.crt'}"),
            f"--auth-supernode-private-key={bundle / 'supernode.key'}",
            f'--node-config=name="{service}" data="{data}" state="{self.home(service)}"',
        ]


MODES = {"direct": Direct, "superlink": SuperLink, "bare": BareSuperNodes}
