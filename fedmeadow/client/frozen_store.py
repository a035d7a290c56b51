"""The frozen arrays that a node was sent, so that it need not be sent them again."""

from contextlib import suppress
from pathlib import Path

from flwr.app import RecordDict

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.frozen import digest_in
from fedmeadow.common.storage import Format

_FORMAT = Format("frozen arrays", 1)
_held: dict[tuple[Path | None, str], Arrays] = {}


def frozen_for(request: RecordDict, folder: Path | None) -> Arrays | None:
    """None if the server must send them. A real site also keeps them in its `folder`.

    That file is a cache: if it is lost, damaged or cannot be written, the arrays travel again.
    """
    digest = digest_in(request)
    if not digest:
        return {}
    if (folder, digest) in _held:
        return _held[folder, digest]
    file = folder and folder / "frozen.safetensors"
    arrays = None
    with suppress(InputError, OSError):
        if wire.FROZEN in request:
            arrays = wire.from_record(request.array_records[wire.FROZEN])
            if file:
                _FORMAT.write(file, arrays, {"digest": digest})
        elif file and (stored := _FORMAT.read(file))[1] == {"digest": digest}:
            arrays = stored[0]
    if arrays is not None:
        forget_frozen()
        _held[folder, digest] = arrays
    return arrays


def forget_frozen() -> None:
    _held.clear()
