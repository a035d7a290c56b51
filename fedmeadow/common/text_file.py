"""Reads text as people save it, by the rules and the libraries of a web browser."""

import codecs
import re
from pathlib import Path

import chardetng_py
import webencodings

from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices, tell

LARGEST_TEXT_FILE = 1 << 20
# Where a few letters fit several code pages, a browser goes by a site's domain. This one means
# Windows-1252, without which it reads "naïve" and "µmol" as Baltic or Slovak.
_WESTERN = b"edu"
_SHOWN_FROM = 1 << 16  # the characters of a file among which a note finds its examples


def read_text(path: Path, limit: int = LARGEST_TEXT_FILE) -> str:
    """Return the text of a file whose format must be Unicode, such as TOML or JSON."""
    text, used = _decode(path, read_bytes(path, limit), webencodings.UTF8, "Save it as UTF-8.")
    if used != "UTF-8":
        tell(f"Read {path} as {used}.")
    return text


def decode_text(path: Path, raw: bytes, encoding: str, notices: Notices) -> str:
    """Return the text of a file that a spreadsheet may have saved, and note all but UTF-8.

    Args:
        path: The file, for messages.
        raw: Its bytes.
        encoding: The code page of a file that is not Unicode, or nothing to have it detected.
        notices: Takes the note.
    """
    codec = webencodings.lookup(chardetng_py.detect(raw, allow_utf8=True, tld=_WESTERN))
    if encoding and codec is not webencodings.UTF8:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    text, used = _decode(path, raw, codec, "Save it as UTF-8, or set data.encoding.")
    if not used.startswith("UTF"):
        notices.note(
            f"Read {path} as {used}. It has {_beyond_ascii(text)}. If that is garbled, set "
            'data.encoding to its code page, such as "windows-1250".'
        )
    elif used != "UTF-8":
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


def _decode(path: Path, raw: bytes, codec: webencodings.Encoding, cure: str) -> tuple[str, str]:
    """Return the text, with line feeds, and its encoding. A byte-order mark overrules `codec`."""
    try:
        text, used = webencodings.decode(raw, codec, errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        name = codec.name if error.encoding == "charmap" else error.encoding
        raise InputError(f"{path}, line {line}: not {_title(name)} text. {cure}") from None
    return re.sub(r"\r\n?", "\n", text), _title(used.name)


def _title(encoding: str) -> str:
    return re.sub(r"(?<=16)-?[LB]E", "", encoding.upper()).replace("WINDOWS", "Windows")


def _beyond_ascii(text: str) -> str:
    """Return the first few cells that show whether the code page is the right one."""
    first = re.search(r"[^\0-\x7f]", text)
    start = text.rfind("\n", 0, first.start()) + 1 if first else 0
    cells = dict.fromkeys(re.split(r"[\n\t,;|/\\]", text[start : start + _SHOWN_FROM]))
    return ", ".join([f"'{cell[:40]}'" for cell in cells if not cell.isascii()][:5])
