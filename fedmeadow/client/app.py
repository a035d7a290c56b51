"""The ClientApp. A node unpacks each message and serves the clients named in it.

A bare SuperNode starts a process for every message, so PyTorch is imported only when one needs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import DEBUG, ERROR, INFO

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.common.logger import log

from fedmeadow.client.failures import describe_failure, told_to_server
from fedmeadow.client.frozen_store import frozen_for
from fedmeadow.client.journal import Entry
from fedmeadow.client.node import Node
from fedmeadow.client.settings import SiteSettings
from fedmeadow.client.state import StorageError
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.notices import tell
from fedmeadow.common.privacy.accountant import accounting_library
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import REFUSAL, ROSTER, SETUP, SITE_INFO, RunSetup
from fedmeadow.common.protocol.packing import Parcels, pack, unpack
from fedmeadow.common.storage import make_private
from fedmeadow.common.text import escape_controls, printable
from fedmeadow.common.training.remarks import take_remarks


def _keep_journal(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A reply that cannot be recorded does not leave."""
    site = SiteSettings.of(context.node_config)
    if not (site and message.metadata.message_type in wire.TASKS):
        return call_next(message, context)
    setup = setup_in(message)
    with suppress(OSError):  # whatever writes there next says so
        make_private(site.state_folder)
    try:
        reply = call_next(message, context)
    except Exception as error:
        reply = _failure(message, explain(error))
    try:
        (entry := Entry.of(setup, site.name, message, reply)).keep(site.state_folder / setup.run)
    except StorageError as error:
        return _failure(message, f"{site.name}: {error}")
    log(INFO, "%s", escape_controls(entry.in_words()))
    return reply


def _failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


app = ClientApp(mods=[_keep_journal])


@app.query("describe")
def describe(message: Message, context: Context) -> Message:
    from fedmeadow.client.site_info import describe_site
    from fedmeadow.client.worker import worker_for

    try:
        setup = setup_in(message)
        if site := SiteSettings.of(context.node_config):
            site.terms.check_experiment(setup.experiment)
            with _discreetly(site, setup):
                info, federation = describe_site(site, setup.experiment)
            for note in (*federation.caveats, *federation.notes):
                log(INFO, "%s", escape_controls(note))
            key, text = SITE_INFO, info.model_dump_json()
        else:
            key, text = ROSTER, worker_for(setup, None).roster().model_dump_json()
    except Exception as error:
        who = context.node_config.get("name") or "A node"
        return _failure(message, f"{who} could not load the experiment: {explain(error)}")
    return Message(RecordDict({key: ConfigRecord({key: text})}), reply_to=message)


@contextmanager
def _discreetly(site: SiteSettings, setup: RunSetup) -> Iterator[None]:
    """What a site can refuse without a look at its data comes first, and is said in full."""
    if not (privacy := setup.experiment.privacy).hides_clients:
        yield
        return
    site.adopt(setup.experiment)
    if privacy.epsilon:
        accounting_library()
        site.privacy_ledger(setup.experiment, setup.run).account()
    try:
        yield
    except Exception as error:
        raise told_to_server(error) from None


@app.query("refuse")
def hear_refusal(message: Message, _context: Context) -> Message:
    log(ERROR, "The server refused this site: %s.", refusal_in(message))
    return Message(RecordDict(), reply_to=message)


@app.query("ping")
@app.query("end")
def acknowledge(message: Message, _context: Context) -> Message:
    return Message(RecordDict(), reply_to=message)


def refusal_in(message: Message) -> str:
    return printable(str(message.content[REFUSAL][REFUSAL]))


@app.train()
@app.evaluate()
@app.query("ask")
@app.query("release")
@app.query("keys")
def serve(message: Message, context: Context) -> Message:
    site, kind = SiteSettings.of(context.node_config), message.metadata.message_type
    node, requests, replies = Node(setup := setup_in(message), site), {}, Parcels()
    for name, request in unpack(message.content).items():
        assert isinstance(request, RecordDict)
        if (frozen := frozen_for(request, node.folder(name) if site else None)) is None:
            return Message(RecordDict({wire.LACKS_FROZEN: ConfigRecord()}), reply_to=message)
        requests[name] = request, frozen
    for name, reply in node.respond(kind, requests).items():
        # A simulation has one disk. Mend that, and the run resumes as if nothing had happened.
        if isinstance(reply, StorageError) and not (site or setup.experiment.faults.allow_missing):
            return Message(Error(wire.STORAGE_FAILED, f"{name}: {reply}"), reply_to=message)
        if isinstance(reply, Exception):
            log(INFO if site else DEBUG, "%s failed", name, exc_info=reply)
            if site and setup.experiment.privacy.hides_clients and kind != wire.KEYS:
                reply = told_to_server(reply)
        elif site and kind == wire.RELEASE:
            log(INFO, "The released model and this site's own are in %s", node.folder(name))
        replies[name] = describe_failure(reply) if isinstance(reply, Exception) else reply
    content = pack(replies, flat=site is not None)
    if (remarks := take_remarks()) and not site:
        content[wire.REMARKS] = ConfigRecord({wire.REMARKS: remarks})
    for text in remarks if site else ():
        tell(text)
    return Message(content, reply_to=message)


def setup_in(message: Message) -> RunSetup:
    if SETUP not in message.content:
        raise InputError(
            "This node runs only FedMeadow's client. Send to it through "
            "fedmeadow.server.connect(grid)."
        )
    return RunSetup.model_validate_json(str(message.content[SETUP][SETUP]))
