"""`fedmeadow join` and `check`: the ClientApp, as a site's long-lived process."""

import math
import time
from pathlib import Path
from typing import NoReturn

from fedmeadow.analysis.cohort.files import TABLE_FILE
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.client.site.journal import began_with_0_3
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site, in_words
from fedmeadow.client.worker import release_worker
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.settings import Experiment, validate
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.federation.federation import with_own_encoding
from fedmeadow.common.storage import check_writable
from fedmeadow.deployment.attendant import Attendant
from fedmeadow.deployment.connection import DisconnectedError, Link, Say, TakenError
from fedmeadow.deployment.credentials import Bundle
from fedmeadow.deployment.direct.site import Connection
from fedmeadow.deployment.superlink.site import SuperLinkConnection
from fedmeadow.launch.environment import quiet_flower
from fedmeadow.server.grids.base import new_run

_RETRY_SECONDS = 1.0


def choose_connection(
    bundle: Path | None,
    server: str | None,
    name: str | None,
    insecure: bool,
    superlink: str | None = None,
) -> Connection | SuperLinkConnection:
    """Return the connection that the options of `join` or `check` describe."""
    if server and superlink:
        raise InputError("Give --server or --superlink, not both.")
    if bundle and not (insecure or name):
        opened = Bundle.open(bundle)
        if superlink:
            return SuperLinkConnection(superlink, opened.name, bundle.resolve())
        return Connection(server or opened.address, opened.name, opened.token, opened.authority)
    address = server or superlink
    if insecure and name and address and not bundle:
        return SuperLinkConnection(address, name) if superlink else Connection(address, name)
    raise InputError(
        "Give the site's --bundle. Or, without encryption or authentication, give --insecure, "
        "--name, and --server or --superlink."
    )


def join(link: Link, site: SiteSettings, wait: float, say: Say) -> Path:
    """Serve one run, through any number of broken links, and return the folder of its models."""
    attendant = Attendant(site, say)
    _prepare(site, attendant.note, say)
    return _serve_run(link, attendant, wait)


def stay(link: Link, site: SiteSettings, say: Say) -> NoReturn:
    """Serve run after run, however long the server is away between them."""
    _prepare(site, say, say)
    while True:
        try:
            folder = _serve_run(link, Attendant(site, say, stays=True), math.inf)
            say(results_in_words(folder))
        except RunError as error:
            say(str(error))
        release_worker()
        time.sleep(_RETRY_SECONDS)


def results_in_words(folder: Path) -> str:
    """Return the line that says where a site finds what a run or a description has left it."""
    if (folder / TABLE_FILE).exists():
        return f"This site's own table is {folder / REPORT_FILE}"
    return f"The models are in {folder}"


def check_data(site: SiteSettings, say: Say, declared: object = None, run: str = "") -> str:
    """Read all of the site's data, say what is doubtful, and return what was understood.

    A table is held against the `declared` columns, and read as it is for the `run`, if any.
    """
    experiment = Experiment(data=validate(Data, {"columns": declared or []}, "data."))
    info, federation = describe_site(site, experiment, run)
    federation = with_own_encoding(federation, site.adopt(experiment))
    for note in (*federation.caveats, *federation.notes):
        say(note)
    return in_words(info, federation)


def check_link(link: Link) -> list[str]:
    """Try the connection, and return what that shows, as sentences."""
    try:
        with quiet_flower():
            return link.check()
    except DisconnectedError as error:
        raise RunError(f"No connection to {link.address}: {error}") from None


def _prepare(site: SiteSettings, note: Say, say: Say) -> None:
    """Read the data before any connection. `note` is told what a run may find again."""
    check_writable(site.state_folder)
    if site.identity is None and site.require:
        say(
            "Warning: without a certificate in its bundle, this site cannot check its peers' keys. "
            "Secure sums then hide its data only from a server that follows the protocol."
        )
    # A run of 0.3 may be resumed with columns that a new run would refuse, once it is asked for.
    earlier = [folder.name for folder in site.state_folder.glob("*/") if began_with_0_3(folder)]
    for line in check_data(site, note, run=min(earlier, default="")).splitlines():
        say(line)


def _serve_run(link: Link, attendant: Attendant, wait: float) -> Path:
    """Attend a run until it ends, and return the folder of its models.

    A broken link is tried again for `wait` seconds.
    """
    name = attendant.site.name
    say = attendant.say
    broken_since = time.monotonic()
    complaint = ""  # empty while the link holds
    taken_since = math.inf  # since when the server has said that the site's name is in use

    def admitted() -> None:
        nonlocal complaint, taken_since
        complaint = ""
        taken_since = math.inf
        say(f"Connected to {link.address} as {name}.")

    while True:
        try:
            new_run()
            with quiet_flower():
                link.attend(attendant.answer, admitted, say)
            break
        except DisconnectedError as error:
            now = time.monotonic()
            taken = isinstance(error, TakenError)
            if not complaint:
                broken_since = now
            if not complaint or (taken and taken_since == math.inf):
                complaint = str(error) or "no reason"
                trying = "trying again" if wait == math.inf else f"trying for {wait:g} s"
                say(f"Not connected to {link.address}; {trying}. {complaint}")
            taken_since = min(taken_since, now) if taken else math.inf
            if now - taken_since > link.lingers:
                raise InputError(f"{link.address} refused {name}: {error}.") from None
            if now - broken_since > wait:
                if not attendant.models():
                    raise RunError(f"No connection to {link.address}: {error}") from None
                say("The server went away after the release, without ending the run.")
                break
            time.sleep(_RETRY_SECONDS)
    folder = attendant.models()
    if folder is None:
        cause = f" Its last failure was: {attendant.failure}" if attendant.failure else ""
        raise RunError(
            f"The run has ended, and {name} did not get its models. To get them, join again "
            f"while the server runs it with --resume.{cause}"
        )
    return folder
