"""Reads text as people save it."""

import codecs
from pathlib import Path

from fedmeadow.common.errors import InputError

LARGEST_TEXT_FILE = 1 << 20


def read_text(path: Path, limit: int = LARGEST_TEXT_FILE, fallback: str | None = None) -> str:
    """Read UTF-8, UTF-16 or else `fallback`, with or without a byte-order mark, any line ending."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > limit
            raw = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large or len(raw) > limit:
        raise InputError(
            f"{path} is larger than the limit of {limit >> 20} MiB for this kind of file."
        )
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        # Where some of it is UTF-8, another encoding would garble that.
        if not (fallback and raw.decode(errors="ignore").isascii()):
            raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
        text = raw.decode(fallback, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
