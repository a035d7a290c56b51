"""The ClientApp. A node unpacks each message and serves the clients named in it.

A bare SuperNode starts a process for every message, so PyTorch is imported only when one needs it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from logging import DEBUG, ERROR, INFO

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common.constant import ErrorCode
from flwr.common.logger import log
from pydantic import ValidationError

from fedmeadow.client.failures import describe_failure, said_in_full, told_to_server
from fedmeadow.client.mods import ModRefusalError, Mods
from fedmeadow.client.node import Node
from fedmeadow.client.site.journal import Entry
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site.site_log import site_log
from fedmeadow.client.state import StorageError, frozen_for
from fedmeadow.common.errors import ExperimentError, explain
from fedmeadow.common.notices import UNSENT, tell
from fedmeadow.common.privacy.disclosure import disclosure_for
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import (
    REFUSAL,
    ROSTER,
    SETUP,
    SITE_INFO,
    Roster,
    RunSetup,
    SiteInfo,
)
from fedmeadow.common.protocol.packing import Parcels, pack, unpack
from fedmeadow.common.storage import make_private
from fedmeadow.common.text import escape_controls, printable


def _keep_journal(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Record each of a real site's replies. One that cannot be recorded does not leave."""
    site = SiteSettings.of(context.node_config)
    if not (site and message.metadata.message_type in wire.TASKS):
        return call_next(message, context)
    setup = setup_in(message)
    with suppress(OSError):  # whatever writes there next says so
        make_private(site.state_folder)
    try:
        reply = call_next(message, context)
    except Exception as error:
        reply = _failure(message, _reason(error, site, setup))
    try:
        entry = Entry.of(setup, site.name, message, reply)
        entry.keep(site.state_folder / setup.run)
    except Exception as error:
        return _failure(message, f"{site.name}: {_reason(error, site, setup)}")
    log(INFO, "%s", escape_controls(entry.in_words()))
    return reply


def _failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _reason(error: Exception, site: SiteSettings | None, setup: RunSetup) -> str:
    """Return what the server is told of an error. A simulated client has no secrets from it."""
    if site:
        return told_to_server(error, disclosure_for(setup.experiment.privacy))
    return describe_failure(error)


def make_client_app(mods: Sequence[Mod] = ()) -> ClientApp:
    """Return FedMeadow's ClientApp, with Flower's mods or your own around each client.

    Args:
        mods: The outermost comes first. Each is called for every request to every client. Flower's
            `LocalDpMod` and its clipping mods act on training alone.

    Raises:
        InputError: A mod is for Flower's legacy strategies, as its SecAgg mods are.
    """
    around = Mods(mods)
    app = ClientApp(mods=[_keep_journal])
    app.train()(partial(serve, around))
    app.evaluate()(partial(serve, around))
    for action in ("ask", "release", "keys"):
        app.query(action)(partial(serve, around))
    app.query("describe")(partial(describe, around))
    app.query("refuse")(hear_refusal)
    app.query("ping")(acknowledge)
    app.query("end")(acknowledge)
    return app


def describe(mods: Mods, message: Message, context: Context) -> Message:
    """Load the data, and reply with a site's description or with a simulation's roster."""
    site = SiteSettings.of(context.node_config)
    setup = setup_in(message)
    try:
        mods.check(setup.experiment.privacy)
        description = _description(site, setup, bool(mods))
    except Exception as error:
        who = site.name if site else "A node"
        reason = _reason(error, site, setup) if site else explain(error)
        return _failure(message, f"{who} could not load the experiment: {reason}")
    key = SITE_INFO if site else ROSTER
    record = ConfigRecord({key: description.model_dump_json()})
    return Message(RecordDict({key: record}), reply_to=message)


def _description(site: SiteSettings | None, setup: RunSetup, has_mods: bool) -> SiteInfo | Roster:
    from fedmeadow.client.cohort import introduction
    from fedmeadow.client.worker import worker_for

    if setup.describes:
        return introduction(setup, site)
    if site:
        return _describe_site(site, setup)
    return worker_for(setup, None).roster().model_copy(update={"has_mods": has_mods})


def _describe_site(site: SiteSettings, setup: RunSetup) -> SiteInfo:
    """Return a site's description. What it can refuse without a look at its data comes first."""
    from fedmeadow.client.site_info import describe_site

    with said_in_full():
        site.check_experiment(setup.experiment)
    site.privacy_ledger(setup.experiment, setup.run).has_spent()  # refuses too large a budget
    info, federation = describe_site(site, setup.experiment, setup.run)
    for note in (*federation.caveats, *federation.notes):
        site_log().note(note)
    return info


def hear_refusal(message: Message, _context: Context) -> Message:
    """Log why the server has refused this site."""
    log(ERROR, "The server refused this site: %s.", refusal_in(message))
    return Message(RecordDict(), reply_to=message)


def acknowledge(message: Message, _context: Context) -> Message:
    """Reply with nothing, to show that the node is there."""
    return Message(RecordDict(), reply_to=message)


def refusal_in(message: Message) -> str:
    """Return the reason in the server's refusal."""
    return printable(str(message.content[REFUSAL][REFUSAL]))


def serve(mods: Mods, message: Message, context: Context) -> Message:
    """Answer the request of each client that a message names."""
    site = SiteSettings.of(context.node_config)
    kind = message.metadata.message_type
    setup = setup_in(message)
    node = Node(setup, site, partial(mods.respond, message, context), may_sum=not mods)
    requests = {}
    replies = Parcels()
    for name, request in unpack(message.content).items():
        assert isinstance(request, RecordDict)
        frozen = frozen_for(request, node.folder(name) if site else None)
        if frozen is None:
            return Message(RecordDict({wire.LACKS_FROZEN: ConfigRecord()}), reply_to=message)
        requests[name] = request, frozen
    for name, reply in node.respond(kind, requests).items():
        # A simulation has one disk. Mend that, and the run resumes as if nothing had happened.
        if isinstance(reply, StorageError) and not (site or setup.experiment.faults.allow_missing):
            return Message(Error(wire.STORAGE_FAILED, f"{name}: {reply}"), reply_to=message)
        if isinstance(reply, ModRefusalError) and not site:
            return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, str(reply)), reply_to=message)
        if isinstance(reply, Exception):
            log(INFO if site else DEBUG, "%s failed", name, exc_info=reply)
            replies[name] = _reason(reply, site, setup)
            continue
        replies[name] = reply
        if site and kind == wire.RELEASE:
            log(INFO, "The released model and this site's own are in %s", node.folder(name))
    content = pack(replies, flat=site is not None)
    notes = UNSENT.take()
    if site:
        for text in notes:
            tell(text)
    elif notes:
        content[wire.NOTES] = ConfigRecord({wire.NOTES: notes})
    return Message(content, reply_to=message)


def setup_in(message: Message) -> RunSetup:
    """Return the run that a message is of, or raise ExperimentError if it is not ours."""
    if SETUP not in message.content:
        raise ExperimentError(
            "This node runs only FedMeadow's client. Send to it through "
            "fedmeadow.server.connect(grid)."
        )
    try:
        return RunSetup.model_validate_json(str(message.content[SETUP][SETUP]))
    except ValidationError as error:
        raise ExperimentError(explain(error)) from None


app = make_client_app()
