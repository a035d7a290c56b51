"""`fedmeadow join` and `check`: the ClientApp, as a site's long-lived process."""

import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from fedmeadow.client.app import app as client_app
from fedmeadow.client.app import refusal_in
from fedmeadow.client.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models.weights_file import MODEL_FILE, MODEL_FORMAT, PERSONAL_FILE
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import SETUP, RunSetup
from fedmeadow.common.protocol.packing import unpack
from fedmeadow.common.storage import check_writable
from fedmeadow.common.text import some
from fedmeadow.deployment.credentials import Bundle
from fedmeadow.deployment.direct import envelope
from fedmeadow.deployment.direct.site import Connection, DisconnectedError, RefusedError
from fedmeadow.launch.environment import quiet_flower
from fedmeadow.server.grids.base import new_run

_RETRY_SECONDS = 1.0
_OWN_LINK_LASTS = 45  # seconds, until the server has noticed that it was cut

Say = Callable[[str], None]


def choose_connection(
    bundle: Path | None, server: str | None, name: str | None, insecure: bool
) -> Connection:
    if bundle and not (insecure or name):
        own = Bundle.open(bundle)
        connection = Connection(own.address, own.name, own.token, own.authority)
        return replace(connection, address=server) if server else connection
    if insecure and server and name and not bundle:
        return Connection(server, name)
    raise InputError(
        "Give the site's --bundle. Or, without encryption or authentication, give --insecure, "
        "--server and --name."
    )


@dataclass
class _Attendant:
    """Answers the server, and keeps track of whether the site has the run's models."""

    site: SiteSettings
    say: Say
    folder: Path | None = None  # of the run that the server last named
    awaiting: bool = False  # whether the run has gone on since the last release that it took
    failure: str = ""

    def answer(self, message: Message) -> Message:
        kind, site = message.metadata.message_type, self.site
        if kind == wire.REFUSE:
            raise RefusedError(f"The server refused {site.name}: {refusal_in(message)}.")
        setup = RunSetup.model_validate_json(str(message.content[SETUP][SETUP]))
        self.folder = site.state_folder / setup.run
        self.awaiting |= kind != wire.DESCRIBE
        context = Context(message.metadata.run_id, 0, site.model_dump(), RecordDict(), {})
        if (reply := client_app(message, context)).has_error():
            self._fail(str(reply.error.reason))
        elif kind == wire.DESCRIBE or wire.LACKS_FROZEN in reply.content:
            pass
        elif isinstance(why := unpack(reply.content)[site.name], str):
            self._fail(why)
        elif kind == wire.RELEASE:
            self.awaiting = False
            self.say(f"Received the models in {self.folder}")
        elif kind == "train":
            self.say("Answered a round.")
        return reply

    def models(self) -> Path | None:
        """Their folder, if they are whole. An earlier process may have received them."""
        if self.folder is None or self.awaiting:
            return None
        try:
            for name in (MODEL_FILE, PERSONAL_FILE):
                MODEL_FORMAT.read(self.folder / name)
        except InputError:
            return None
        return self.folder

    def _fail(self, reason: str) -> None:
        self.failure = reason
        self.say(f"Failed: {reason}")


def join(connection: Connection, site: SiteSettings, wait: float, say: Say) -> Path:
    """Serve one run, through any number of broken links. Returns the folder of its models."""
    check_writable(site.state_folder)
    say(check_data(site, say))
    new_run()
    attendant = _Attendant(site, say)
    since, complaint, taken = time.monotonic(), "", 0

    def admitted() -> None:
        nonlocal complaint
        complaint = ""
        say(f"Connected to {connection.address} as {site.name}.")

    while True:
        try:
            with quiet_flower():
                connection.attend(attendant.answer, admitted)
            break
        except DisconnectedError as error:
            if not complaint:
                since, complaint = time.monotonic(), str(error) or "no reason"
                say(f"Not connected to {connection.address}; trying for {wait:g} s. {complaint}")
            taken = taken + 1 if str(error) == envelope.TAKEN else 0
            if taken * _RETRY_SECONDS > _OWN_LINK_LASTS:
                raise InputError(f"{connection.address} refused {site.name}: {error}.") from None
            if time.monotonic() - since > wait:
                if not attendant.models():
                    raise RunError(f"No connection to {connection.address}: {error}") from None
                say("The server went away after the release, without ending the run.")
                break
            time.sleep(_RETRY_SECONDS)
    if (folder := attendant.models()) is None:
        cause = f" Its last failure was: {attendant.failure}" if attendant.failure else ""
        raise RunError(
            f"The run has ended, and {site.name} did not get its models. To get them, join again "
            f"while the server runs `serve --resume`.{cause}"
        )
    return folder


def check_data(site: SiteSettings, say: Say) -> str:
    info, notes = describe_site(site, Experiment())
    for note in notes:
        say(note)
    return (
        f"{info.samples:,} training examples of {len(info.classes)} classes "
        f"({some(info.classes, 10)}), {'colour' if info.channels > 1 else 'grey'}, about "
        f"{info.native_size} pixels. Device: {info.device}."
    )


def check_server(connection: Connection) -> str:
    try:
        connection.attend(None, lambda: None)
    except DisconnectedError as error:
        raise RunError(f"No connection to {connection.address}: {error}") from None
    return f"{connection.address} admits {connection.name}."


def check_superlink(address: str, authority: bytes | None) -> str:
    """Only a SuperNode can try its key, since trying it signs the node in."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and authority):
        raise InputError("To check a SuperLink, give it as HOST:PORT, with the site's --bundle.")
    trust = ssl.create_default_context(cadata=authority.decode())
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as plain:
            trust.wrap_socket(plain, server_hostname=host.strip("[]")).close()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The certificate of {address} is not trusted: {error.verify_message}."
        ) from None
    except (OSError, OverflowError) as error:
        raise RunError(f"No connection to {address}: {error}") from None
    return f"{address} has this federation's certificate."
