"""What a user's Strategy writes into a message, as a request that our clients act on.

Flower leaves the meaning of a config to the ClientApp. So a key that ours does not know is refused
here, before the message leaves, since a client would pass over it.
"""

import json
from collections.abc import Mapping
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedmeadow.common.config.settings import Experiment, Train, validate
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import request_keys
from fedmeadow.common.protocol.messages import ROUND_SETTINGS
from fedmeadow.strategies.contract.composition import check_composition
from fedmeadow.strategies.registry import make_part, parts_from_json, parts_to_json

_PROXIMAL_MU = "proximal-mu"  # as Flower's FedProx sends it
# Flower's examples also use these names for the keys of [train].
_SYNONYMS = {"learning-rate": "lr", "local-epochs": "epochs"}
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
    if _PROXIMAL_MU in added:
        config["parts"] = _with_fedprox(str(config.get("parts", "{}")), added.pop(_PROXIMAL_MU))
    config["settings"] = json.dumps(_round_settings(experiment.train, added))
    # A Strategy may send one RecordDict to all nodes, and keep its config for the next round.
    message.content = RecordDict({**message.content, wire.CONFIG: ConfigRecord(config)})


def _check_records(content: RecordDict, known: set[str]) -> None:
    unread = sorted(content.keys() - known - _OTHER_RECORDS)
    if unread:
        raise InputError(
            f"FedMeadow's clients would ignore the record '{unread[0]}'. They read the model from "
            f"'{wire.ARRAYS}' and the settings from '{wire.CONFIG}', which are Flower's defaults."
        )


def _with_fedprox(parts_json: str, mu: object) -> str:
    """The term travels as our own method, so a site's --methods decides whether it may run."""
    try:
        parts = [*parts_from_json(parts_json), make_part("fedprox", {"mu": mu})]
        check_composition(parts)
    except InputError as error:
        raise InputError(f"'{_PROXIMAL_MU}' cannot be applied. {error}") from None
    return parts_to_json(parts)


def _round_settings(train: Train, added: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in added.items():
        dashed = key.replace("_", "-")
        name = _SYNONYMS.get(dashed, dashed)
        if name not in ROUND_SETTINGS:
            known = ", ".join([*ROUND_SETTINGS, _PROXIMAL_MU])
            raise InputError(
                f"FedMeadow's clients would ignore '{key}' in the config of a round. They take "
                f"{known}. All else about their training is set in the experiment."
            )
        if name in settings:
            raise InputError(f"'{key}' sets {name} a second time in the config of a round.")
        try:
            validate(Train, train.model_dump() | {name: value}, "train.")
        except InputError as error:
            raise InputError(f"'{key}' cannot be applied. {error}") from None
        settings[name] = value
    return settings
