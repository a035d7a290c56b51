"""Reads text as people save it."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices, tell
from fedmeadow.common.text import some

LARGEST_TEXT_FILE = 1 << 20
_ENCODINGS = {
    "ascii": "UTF-8",
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
}


def read_text(path: Path, limit: int = LARGEST_TEXT_FILE) -> str:
    """Return the text of a file whose format must be Unicode, such as TOML or JSON."""
    text, encoding = _decode(path, limit)
    if not encoding.startswith("UTF"):
        line = re.split(r"[^\0-\x7f]", text, maxsplit=1)[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.")
    if encoding != "UTF-8":
        tell(f"Read {path} as {encoding}.")
    return text


def read_text_file(path: Path, notices: Notices, limit: int = LARGEST_TEXT_FILE) -> str:
    """Return the text of a file that a spreadsheet may have saved. Note any encoding but UTF-8."""
    text, encoding = _decode(path, limit)
    if not encoding.startswith("UTF"):
        cells = dict.fromkeys(re.split(r"[\n\t,;|/\\]", text))
        shown = some(f"'{cell[:40]}'" for cell in cells if not cell.isascii())
        notices.note(
            f"Read {path} as {encoding}. It has {shown}. If that is garbled, save the file as "
            "UTF-8."
        )
    elif encoding != "UTF-8":
        notices.note(f"Read {path} as {encoding}.")
    return text


def _decode(path: Path, limit: int) -> tuple[str, str]:
    """Return a file's text, with a line feed for any line ending, and its encoding's name."""
    # A few names among paths are too little to judge a language by: the library then takes even
    # valid UTF-8 for another encoding. With a sample of one byte, it takes the first that fits.
    raw = _read_bytes(path, limit)
    match = from_bytes(
        raw,
        cp_isolation=list(_ENCODINGS),
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    if match.encoding == "cp1252" and not raw.decode(errors="ignore").isascii():
        # One name would have two spellings.
        raise InputError(f"{path} is only partly UTF-8 text. Save all of it as UTF-8.")
    return re.sub(r"\r\n?", "\n", str(match)), _ENCODINGS[match.encoding]


def _read_bytes(path: Path, limit: int) -> bytes:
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
