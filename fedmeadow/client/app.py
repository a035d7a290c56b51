"""The ClientApp. A node unpacks each message and serves the clients named in it."""

from logging import DEBUG

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.common.logger import log

from fedmeadow.client.adapter import respond
from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.client.simulated import Site, Worker, worker_for
from fedmeadow.common.device import using_threads
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.handshake import BRIEF, ROSTER, Brief
from fedmeadow.common.packing import pack, unpack

app = ClientApp()


@app.query("describe")
def describe(message: Message, context: Context) -> Message:
    try:
        roster = _worker(message, context).roster()
    except Exception as error:
        code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
        return Message(Error(code, explain(error)), reply_to=message)
    content = RecordDict({ROSTER: ConfigRecord({ROSTER: roster.model_dump_json()})})
    return Message(content, reply_to=message)


@app.train()
@app.evaluate()
@app.query("ask")
@app.query("census")
@app.query("release")
def serve(message: Message, context: Context) -> Message:
    worker, kind = _worker(message, context), message.metadata.message_type
    with using_threads(worker.experiment.train.threads):
        replies = {
            name: _serve_one(Site(name, worker), kind, request)
            for name, request in unpack(message.content).items()
            if isinstance(request, RecordDict)
        }
    return Message(pack(replies), reply_to=message)


def _serve_one(site: Site, kind: str, request: RecordDict) -> RecordDict | str:
    """One client's failure must not cost the others in its pack their replies."""
    try:
        return respond(MeadowClient(site), kind, request)
    except Exception as error:
        log(DEBUG, "%s failed", site.name, exc_info=True)
        return explain(error)


def _worker(message: Message, context: Context) -> Worker:
    if "data" in context.node_config:
        raise InputError("This node names its own data, but this release runs simulations only.")
    if BRIEF not in message.content:
        raise InputError("Send to FedMeadow's clients through fedmeadow.server.connect(grid).")
    return worker_for(Brief.model_validate_json(str(message.content[BRIEF][BRIEF])))
