"""A SuperLink's control API: submit a run and follow it, and keep its list of sites true."""

import hashlib
import json
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import httpx
import tomli_w
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.cli.build import build_fab_from_disk
from flwr.cli.flower_config import read_superlink_connection
from flwr.cli.utils import flwr_cli_exc_handler, init_http_client_from_connection
from flwr.common.serde import fab_to_proto
from flwr.proto import control_pb2 as control
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedmeadow import __version__
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.text import some
from fedmeadow.deployment.connection import exempt_loopback, proxy_hint
from fedmeadow.deployment.credentials import ServerCredentials
from fedmeadow.launch.environment import quiet_flower
from fedmeadow.server.events import Event, Report, raise_failure

_MOST_RESTARTS = 3  # in a row, without a round between them
_USUAL_START = 30  # seconds


def run_on_superlink(
    connection: str,
    settings: Mapping[str, Any],
    out: str,
    resume: bool,
    wait: float,
    report: Report,
    describes: bool = False,
    tries: Experiment | None = None,
) -> dict[str, Any]:
    """Submit a run to a SuperLink, report its events, and return its summary.

    If the SuperLink or the ServerApp dies, the run is submitted again, to resume. A SuperLink that
    is away is waited for during `wait` seconds. If it only `describes`, there is no summary.
    `tries` is as in `Job`.
    """
    with _control(connection) as link:
        restarts = 0
        started = False
        with flwr_cli_exc_handler():
            nodes = link.ListNodes(control.ListNodesRequest()).nodes_info
        members = json.dumps(sorted(node.name for node in _named(nodes)))
        while True:
            # Sites' messages reach the log too, so events carry a mark that no site can know.
            mark = secrets.token_hex(8)
            config = {"settings": json.dumps(settings), "out": out, "resume": resume, "mark": mark}
            config["tries"] = tries.model_dump_json() if tries else ""
            run = _submit(link, config | {"members": members, "describes": describes})
            event: Event = {}
            try:
                _await_start(link, run, wait, report)
                for event in _events(link, run, mark):
                    if event["event"] == "end":
                        break
                    if event["event"] == "start":
                        out = event["out"]
                        resume = True
                        started = True
                    if event["event"] == "round":
                        restarts = 0
                    report(event)
            except BaseException:
                _stop(link, run)
                raise
            if event.get("event") == "end":
                raise_failure(event)
                return dict(event["summary"])
            cause = _await_verdict(link, run, wait, report)
            _stop(link, run)
            restarts += 1
            if not started or restarts > _MOST_RESTARTS:
                raise RunError(f"The run on '{connection}' ended without a result: {cause}")
            report({"event": "note", "text": f"The run stopped ({cause}). Resuming it."})


def register_sites(
    connection: str, credentials: ServerCredentials, force: bool = False
) -> tuple[list[str], list[str]]:
    """Register each site's key, remove other named keys, and return both lists of names.

    A SuperLink never takes a key again once it was removed, so all is checked first.
    """
    wanted = {}
    for name, member in credentials.members().sites.items():
        key = load_ssh_public_key(member.public_key.encode())
        assert isinstance(key, ec.EllipticCurvePublicKey)
        wanted[name] = public_key_to_bytes(key)
    with _control(connection) as link, flwr_cli_exc_handler():
        nodes = link.ListNodes(control.ListNodesRequest()).nodes_info
        named = _named(nodes)
        stale = [node for node in named if wanted.get(node.name) != node.public_key]
        new = sorted(wanted.keys() - {node.name for node in named if node not in stale})
        if stale and len(stale) == len(named) and not force:
            raise InputError(
                f"None of the SuperLink's sites has its key in {credentials.folder}. If that is "
                f"the right folder, add --force, which removes for good the keys of "
                f"{some(sorted(node.name for node in stale))}."
            )
        spent = [name for name in new if wanted[name] in {node.public_key for node in nodes}]
        if spent:
            raise InputError(
                f"The SuperLink has had the key of {some(spent)} before, and takes no key twice. "
                "Give each a new one with `fedmeadow federation replace`."
            )
        for node in stale:
            link.UnregisterNode(control.UnregisterNodeRequest(node_id=node.node_id))
        for name in new:
            link.RegisterNode(control.RegisterNodeRequest(public_key=wanted[name], name=name))
    return new, sorted(node.name for node in stale)


def _named(nodes: Iterable[NodeInfo]) -> list[NodeInfo]:
    return [node for node in nodes if node.name and node.status != "unregistered"]


@contextmanager
def _control(connection: str) -> Iterator[ControlHttpClient]:
    exempt_loopback()
    with quiet_flower():
        try:
            link = init_http_client_from_connection(read_superlink_connection(connection))
        except (click.ClickException, OSError, ValueError) as error:
            raise InputError(f"--superlink {connection}: {error}") from None
        try:
            with closing(link):
                yield link
        except (click.ClickException, httpx.HTTPError) as error:
            hint = proxy_hint("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY")
            raise RunError(
                f"The SuperLink '{connection}' refused or is away: {error}{hint}"
            ) from None


def _submit(link: ControlHttpClient, config: Mapping[str, Any]) -> int:
    """Start a run, and return its id. Its bundle holds no code: each machine runs its own."""
    components = {"serverapp": "fedmeadow.server.app:app", "clientapp": "fedmeadow.client.app:app"}
    app = {"publisher": "fedmeadow", "components": components, "config": config}
    project = {"name": "fedmeadow-run", "version": __version__}
    with tempfile.TemporaryDirectory() as folder:
        text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
        (Path(folder) / "pyproject.toml").write_text(text, encoding="utf-8")
        content = build_fab_from_disk(Path(folder))
    fab = fab_to_proto(Fab(hashlib.sha256(content).hexdigest(), content, {}))
    with flwr_cli_exc_handler():
        return link.StartRun(control.StartRunRequest(fab=fab)).run_id


def _await_start(link: ControlHttpClient, run: int, wait: float, report: Report) -> None:
    """Wait until the run starts. A SuperLink whose executor has died starts nothing."""
    start = time.monotonic()
    told = False
    with suppress(httpx.HTTPError):
        while _status(link, run)[0] == "pending":
            waited = time.monotonic() - start
            if waited > max(wait, _USUAL_START):
                raise RunError(
                    f"The SuperLink did not start the run within {waited:.0f} s. Look at its log. "
                    "If a proxy is set there, no_proxy must list 127.0.0.1 and localhost."
                )
            if waited > _USUAL_START and not told:
                report({"event": "note", "text": "The SuperLink has yet to start the run."})
                told = True
            time.sleep(0.5)


def _events(link: ControlHttpClient, run: int, mark: str) -> Iterator[Event]:
    """Yield the run's events until it has finished. A broken stream is opened again."""
    seen = 0
    while True:
        number = 0
        rest = ""
        with suppress(httpx.HTTPError):
            for chunk in link.StreamLogs(control.StreamLogsRequest(run_id=run)):
                *lines, rest = (rest + chunk.log_output).split("\n")
                for line in lines:
                    if mark not in line:
                        continue
                    number += 1
                    if number > seen:  # a new stream begins at the start of the log
                        seen = number
                        yield json.JSONDecoder().raw_decode(line.partition(mark)[2])[0]
        try:
            if _status(link, run)[0] == "finished":
                return
        except httpx.HTTPError:
            return
        time.sleep(1)


def _await_verdict(link: ControlHttpClient, run: int, wait: float, report: Report) -> str:
    """Return why the run ended, once the SuperLink answers again."""
    start = time.monotonic()
    told = False
    while True:
        try:
            return _status(link, run)[1] or "the SuperLink was away"
        except httpx.HTTPError:
            if time.monotonic() - start > wait:
                raise
            if not told:
                report({"event": "note", "text": f"The SuperLink is away; waiting {wait:g} s."})
            told = True
            time.sleep(1)


def _status(link: ControlHttpClient, run: int) -> tuple[str, str]:
    try:
        status = link.ListRuns(control.ListRunsRequest(run_id=run)).run_dict[run].status
    except httpx.HTTPStatusError as error:
        if error.response.is_server_error:
            raise
        return "finished", "the SuperLink has forgotten it"
    return status.status, status.details


def _stop(link: ControlHttpClient, run: int) -> None:
    with suppress(httpx.HTTPError):
        link.StopRun(control.StopRunRequest(run_id=run))
