"""Reads text as people save it."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.garbled import garbled_word
from fedmeadow.common.notices import Notices, tell

LARGEST_TEXT_FILE = 1 << 20
_UNICODE = {"ascii": "UTF-8", "utf_8": "UTF-8", "utf_16": "UTF-16", "utf_32": "UTF-32"}
_WESTERN = "Windows-1252"  # as Excel saves a CSV file in Western Europe and the Americas
_CURE = (
    'Save it as UTF-8, or set data.encoding to its code page, such as "windows-1250" (Central '
    'European), "windows-1251" (Cyrillic), "gbk" (Chinese) or "cp932" (Japanese).'
)


def read_text(path: Path, limit: int = LARGEST_TEXT_FILE) -> str:
    """Return the text of a file whose format must be Unicode, such as TOML or JSON."""
    text, used = _decode(path, read_bytes(path, limit), "UTF-8", "Save it as UTF-8.")
    if used != "UTF-8":
        tell(f"Read {path} as {used}.")
    return text


def decode_text(path: Path, raw: bytes, encoding: str, notices: Notices) -> str:
    """Return the text of a file that a spreadsheet may have saved, and note all but UTF-8.

    Args:
        path: The file, for messages.
        raw: Its bytes.
        encoding: The code page of a file that is not Unicode, if the user has named one.
        notices: Takes the note.
    """
    text, used = _decode(path, raw, encoding or _WESTERN, _CURE)
    word = garbled_word(text) if used == _WESTERN and not encoding else None
    if word:
        raise InputError(
            f"{path} is not UTF-8 text, and as {_WESTERN} it has '{word}'. {_CURE} If that word is "
            f'right, set data.encoding = "{_WESTERN.lower()}".'
        )
    if used != "UTF-8":
        notices.note(f"Read {path} as {used}.")
    return text


def read_bytes(path: Path, limit: int = LARGEST_TEXT_FILE) -> bytes:
    """Return a file's bytes, unless it has more than `limit`."""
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
    return raw


def _decode(path: Path, raw: bytes, code_page: str, cure: str) -> tuple[str, str]:
    """Return the text, with line feeds, and its encoding: Unicode, or else the `code_page`."""
    # A few names among numbers are too little to judge a language by. With a sample of one byte,
    # the library takes the first encoding that fits.
    match = from_bytes(
        raw,
        cp_isolation=[*_UNICODE, code_page],
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        preemptive_behaviour=False,
    ).best()
    if match is None:
        tried = " or ".join(dict.fromkeys(["UTF-8", code_page]))
        raise InputError(f"{path} is not {tried} text. {cure}")
    return re.sub(r"\r\n?", "\n", str(match)), _UNICODE.get(match.encoding, code_page)
