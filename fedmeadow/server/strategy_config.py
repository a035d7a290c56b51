"""What a user's Strategy writes into a message, as a request that our clients act on.

Flower leaves the meaning of a config to the ClientApp. So a key that ours does not know is refused
here, before the message leaves, since a client would pass over it.
"""

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import request_keys
from fedmeadow.strategies.flower.round_config import read_round_config

_OTHER_RECORDS = {wire.CONFIG, wire.FROZEN, wire.FROZEN_DIGEST, wire.SECURE}


def translate_config(experiment: Experiment, message: Message) -> None:
    """Give a training or evaluation message the content that our clients read, or refuse it."""
    kind = message.metadata.message_type
    if kind not in (MessageType.TRAIN, MessageType.EVALUATE):
        return
    known = request_keys(kind)
    if kind == MessageType.TRAIN:
        known.add(wire.CLIPPING_NORM)  # only a client knows whether it has the mod for that
    _check_records(message.content, known)
    config = dict(message.content.config_records.get(wire.CONFIG, {}))
    added = {key: config.pop(key) for key in list(config) if key not in known}
    if not added:
        return
    if kind == MessageType.EVALUATE:
        raise InputError(
            f"FedMeadow's clients would ignore '{next(iter(added))}' in the config of an "
            "evaluation, which takes no keys. Leave it out of evaluate_config."
        )
    parts = str(config.get("parts", "{}"))
    config["parts"], config["settings"] = read_round_config(experiment.train, parts, added)
    # A Strategy may send one RecordDict to all nodes, and keep its config for the next round.
    message.content = RecordDict({**message.content, wire.CONFIG: ConfigRecord(config)})


def _check_records(content: RecordDict, known: set[str]) -> None:
    unread = sorted(content.keys() - known - _OTHER_RECORDS)
    if unread:
        raise InputError(
            f"FedMeadow's clients would ignore the record '{unread[0]}'. They read the model from "
            f"'{wire.ARRAYS}' and the settings from '{wire.CONFIG}', which are Flower's defaults."
        )
