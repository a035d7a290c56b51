"""The ClientApp. A node unpacks each message and serves the clients named in it.

A SuperNode starts a process for every message, so PyTorch is imported only when one needs it.
"""

from collections.abc import Callable
from functools import cache
from logging import DEBUG, INFO
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.common.logger import log

from fedmeadow.client.settings import SiteSettings
from fedmeadow.common import wire
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.handshake import BRIEF, CARD, ROSTER, Brief
from fedmeadow.common.packing import Parcels, pack, unpack
from fedmeadow.common.text import folder_name

if TYPE_CHECKING:
    from fedmeadow.client.adapter import Adapter

app = ClientApp()


@app.query("describe")
def describe(message: Message, context: Context) -> Message:
    from fedmeadow.client.card import describe_site
    from fedmeadow.client.worker import worker_for

    try:
        brief = _brief(message)
        if site := SiteSettings.of(context.node_config):
            card, notes = describe_site(site, brief.experiment)
            for note in notes:
                log(INFO, "%s", note)
            key, text = CARD, card.model_dump_json()
        else:
            key, text = ROSTER, worker_for(brief, None).roster().model_dump_json()
    except Exception as error:
        who = context.node_config.get("name") or "A node"
        reason = f"{who} could not load the experiment: {explain(error)}"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
    return Message(RecordDict({key: ConfigRecord({key: text})}), reply_to=message)


@app.train()
@app.evaluate()
@app.query("ask")
@app.query("census")
@app.query("release")
def serve(message: Message, context: Context) -> Message:
    brief, site = _brief(message), SiteSettings.of(context.node_config)
    requests, replies = unpack(message.content), Parcels()

    @cache
    def adapter() -> "Adapter":
        from fedmeadow.client.adapter import Adapter

        return Adapter(len(requests))

    for name, request in requests.items():
        try:
            assert isinstance(request, RecordDict)
            kind = message.metadata.message_type
            replies[name] = _serve_one(brief, site, name, kind, request, adapter)
        except Exception as error:  # one client's failure must not cost the others their replies
            log(INFO if site else DEBUG, "%s failed", name, exc_info=True)
            replies[name] = explain(error)
    if adapter.cache_info().currsize:
        adapter().close()
    return Message(pack(replies, flat=site is not None), reply_to=message)


def _serve_one(
    brief: Brief,
    site: SiteSettings | None,
    name: str,
    kind: str,
    request: RecordDict,
    adapter: Callable[[], "Adapter"],
) -> RecordDict:
    if site and name != site.name:
        raise InputError(f"This message is for {name}, and this site is {site.name}.")
    folder = site.state_folder / brief.run if site else Path(brief.state_folder) / folder_name(name)

    def answer(kind: str) -> RecordDict:
        from fedmeadow.client.numpy_client import MeadowClient
        from fedmeadow.client.worker import Site, worker_for
        from fedmeadow.common.device import using_threads

        with using_threads(brief.experiment.train.threads):
            client = MeadowClient(Site(name, worker_for(brief, site), folder))
            return adapter().respond(client, kind, request)

    if wire.SECURE in request:
        from fedmeadow.client.secure_share import take_part

        return take_part(request, folder, lambda: answer(wire.ASK))
    reply = answer(kind)
    if site and kind == wire.RELEASE:
        log(INFO, "The released model and this site's own are in %s", folder)
    return reply


def _brief(message: Message) -> Brief:
    if BRIEF not in message.content:
        raise InputError("Send to FedMeadow's clients through fedmeadow.server.connect(grid).")
    return Brief.model_validate_json(str(message.content[BRIEF][BRIEF]))
