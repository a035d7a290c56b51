"""The text of a file of rows, which may be compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from fedmeadow.common.data.files.formats import PACKED, TEXT_FORMATS, ending
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some
from fedmeadow.common.text_file import decode_text, read_bytes

LARGEST_TABLE = 256 << 20
_STREAMS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# What those modules raise for a damaged file, and zipfile for one that is locked.
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def table_text(file: Path, encoding: str, notices: Notices) -> str:
    """Return the text, without the marks that old programs pad or end it with."""
    raw = read_bytes(file, LARGEST_TABLE)
    if file.suffix.lower() in PACKED:
        raw = _unpack(file, raw)
    return decode_text(file, raw, encoding, notices).replace("\0", "").rstrip("\x1a")


def _unpack(file: Path, packed: bytes) -> bytes:
    opener = _STREAMS.get(file.suffix.lower())
    try:
        with opener(io.BytesIO(packed)) if opener else _only_member(file, packed) as stream:
            raw: bytes = stream.read(LARGEST_TABLE + 1)
    except _DAMAGE as error:
        raise InputError(f"{file} cannot be unpacked: {error}") from None
    if len(raw) > LARGEST_TABLE:
        raise InputError(f"{file} unpacks to more than the limit of {LARGEST_TABLE >> 20} MiB.")
    return raw


def _only_member(file: Path, packed: bytes) -> IO[bytes]:
    """Open the one table in a zip file, which is delimited text or what the zip's name says."""
    archive = zipfile.ZipFile(io.BytesIO(packed))
    names = [name for name in archive.namelist() if not name.endswith("/") and "MACOSX" not in name]
    formats = [Path(name).suffix.lower() for name in names]
    readable = {ending(file), ".csv", ".tsv", ".txt", ".data"}.intersection(TEXT_FORMATS)
    if len(names) != 1 or formats[0] not in readable:
        raise InputError(f"{file} is an archive of {some(names) or 'nothing'}. Unpack it.")
    return archive.open(names[0])
