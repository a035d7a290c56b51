"""Many clients' messages as one. For a network, all their arrays go into one flat buffer.

Flower pays for each message and each array, so a cohort travels in a few packs. A record that
several clients share, such as the global model, is packed once.
"""

import json
from collections.abc import Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedmeadow.common.protocol.wire import records_of

PACK = "pack"
_BUFFER = "buffer"

# By client name: its records, or the reason why it has none.
Parcels = dict[str, RecordDict | str]


def pack(parcels: Mapping[str, RecordDict | str], flat: bool = True) -> RecordDict:
    """Return the clients' parcels as one message's content.

    With `flat`, all arrays share one buffer. A simulation pays nothing for an array, so it spares
    that copy.
    """
    packed = RecordDict()
    chunks: list[bytes] = []
    layouts: dict[str, list[Any]] = {}
    keys: dict[int, str] = {}
    index: dict[str, dict[str, str] | str] = {}
    for client, content in parcels.items():
        if isinstance(content, str):
            index[client] = content
            continue
        for record in content.values():
            if id(record) in keys:
                continue
            key = keys[id(record)] = str(len(keys))
            if flat and isinstance(record, ArrayRecord):
                layouts[key] = [
                    [name, a.dtype, a.shape, a.stype, len(a.data)] for name, a in record.items()
                ]
                chunks.extend(array.data for array in record.values())
            else:
                packed[key] = record
        index[client] = {name: keys[id(record)] for name, record in content.items()}
    buffer = b"".join(chunks)
    packed[PACK] = ConfigRecord({"index": json.dumps(index), "layouts": json.dumps(layouts)})
    if buffer:
        packed[_BUFFER] = ArrayRecord({_BUFFER: Array("uint8", (len(buffer),), "raw", buffer)})
    return packed


def unpack(packed: RecordDict) -> Parcels:
    """Return the parcels that `pack` put together. Those of the same records are one object."""
    header = records_of(packed, ConfigRecord)[PACK]
    buffer = packed.array_records[_BUFFER][_BUFFER].data if _BUFFER in packed else b""
    records = dict(packed)
    start = 0
    for key, layout in json.loads(str(header["layouts"])).items():
        arrays = {}
        for name, dtype, shape, stype, size in layout:
            arrays[name] = Array(dtype, tuple(shape), stype, buffer[start : start + size])
            start += size
        records[key] = ArrayRecord(arrays)
    parcels: Parcels = {}
    alike: dict[tuple[tuple[str, str], ...], RecordDict] = {}
    for client, entry in json.loads(str(header["index"])).items():
        if isinstance(entry, str):
            parcels[client] = entry
            continue
        keys = tuple(entry.items())
        if keys not in alike:
            alike[keys] = RecordDict({name: records[key] for name, key in keys})
        parcels[client] = alike[keys]
    return parcels
