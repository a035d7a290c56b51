"""What the methods keep at an attached node from round to round. It lives in Flower's Context."""

from logging import WARNING

from flwr.app import Context
from flwr.common.logger import log

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.protocol import wire

_PRIVATE = "fedmeadow.private."  # and the round that wrote it


def load_private(context: Context, version: int) -> Arrays:
    """Return the arrays of the last round that the server accepted. Round 0 has none."""
    record = context.state.array_records.get(f"{_PRIVATE}{version}")
    if version and record is None:
        log(WARNING, "FedMeadow: this node has lost its Context, so its own head starts anew.")
    return wire.from_record(record)


def save_private(context: Context, version: int, arrays: Arrays, accepted: int) -> None:
    """Keep a round's arrays, and the `accepted` ones too, since this round's reply may be lost."""
    for key in list(context.state):
        if key.startswith(_PRIVATE) and key != f"{_PRIVATE}{accepted}":
            del context.state[key]
    context.state[f"{_PRIVATE}{version}"] = wire.to_record(arrays)
