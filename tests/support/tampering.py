"""Clients that misbehave, in simulation or as real sites, and data in which that matters."""

import shutil

import numpy as np
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from sklearn.datasets import load_digits

from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.packing import pack, unpack
from fedmeadow.server.grids.inline import InlineGrid

# Only the last site has the classes 7 to 9, and only the first has 1 and 2.
HELD = {"client-0": [0, 1, 2, 3, 4], "client-1": [0, 3, 4, 5, 6], "client-2": [0, 5, 7, 8, 9]}


def skewed_digits():
    digits = load_digits()
    images, labels = (digits.images * 255 / 16).astype(np.uint8)[:900], digits.target[:900]
    for turn, (name, classes) in enumerate(HELD.items()):
        own = np.isin(labels, classes) & (np.arange(len(labels)) % len(HELD) == turn)
        yield name, images[own], labels[own]


def skewed_simulation(folder):
    """The settings of a simulation whose clients hold `HELD`."""
    names, images, labels = zip(*skewed_digits(), strict=True)
    sites = np.repeat(names, list(map(len, labels)))
    np.savez(folder / "skew.npz", x=np.concatenate(images), y=np.concatenate(labels), site=sites)
    return {"data.source": str(folder / "skew.npz"), "partition.scheme": "column"}


def skew_sites(sites):
    for name, images, labels in skewed_digits():
        shutil.rmtree(folder := sites.root / "sites" / name)
        folder.mkdir()
        np.savez(folder / "data.npz", x=images, y=labels.astype(str))
        sites.data[name] = folder / "data.npz"
    return sites


def tamper(monkeypatch, edit, client="client-2"):
    """`edit(kind, request, reply)` changes an inline client's reply, or returns why it failed."""
    call = InlineGrid._call

    def tampered(grid, message):
        kind = message.metadata.message_type
        if kind == wire.DESCRIBE:
            return call(grid, message)
        requests = unpack(message.content)
        for request in requests.values():
            request[wire.CONFIG].pop("sum-on-node", None)  # so that each reply holds its own model
        reply = call(grid, message)
        if client in requests:
            replies = unpack(reply.content)
            replies[client] = edit(kind, requests[client], replies[client]) or replies[client]
            reply.content = pack(replies, flat=False)
        return reply

    monkeypatch.setattr(InlineGrid, "_call", tampered)


def edit_arrays(reply, record, change):
    reply[record] = wire.to_record(change(wire.from_record(reply[record])))


def kill_worker(monkeypatch, at=None):
    """The inline worker dies at its message number `at`. Returns the kinds of those it got."""
    call, kinds = InlineGrid._call, []

    def dying(grid, message):
        kinds.append(message.metadata.message_type)
        if len(kinds) - 1 != at:
            return call(grid, message)
        reason = "<class 'ray.exceptions.ActorDiedError'>:<'The actor died unexpectedly.'>"
        return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=message)

    monkeypatch.setattr(InlineGrid, "_call", dying)
    return kinds
