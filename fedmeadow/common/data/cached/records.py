"""The cache's records: JSON files that show any damage."""

import zlib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from fedmeadow.common.storage import write_bytes

_HEAD = b'{"crc32":"%08x","record":'
_BLOCK = 1 << 20
T = TypeVar("T", bound=BaseModel)


def write_sealed(file: Path, record: BaseModel) -> None:
    write_bytes(file, _seal(file, record.model_dump_json().encode()))


def read_sealed(file: Path, kind: type[T]) -> T:
    """Raises ValueError if it is damaged."""
    stored = file.read_bytes()
    content = stored[len(_HEAD % 0) : -1]
    if stored != _seal(file, content):
        raise ValueError(f"{file} is damaged")
    return kind.model_validate_json(content)


def checksum_of(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _seal(file: Path, content: bytes) -> bytes:
    """The file's place is part of the sum, so another source's whole record does not pass."""
    place = zlib.crc32(f"{file.parent.name}/{file.name}".encode())
    return _HEAD % zlib.crc32(content, place) + content + b"}"
