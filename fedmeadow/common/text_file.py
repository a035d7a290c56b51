"""Reads text as people save it."""

import re
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import tell
from fedmeadow.common.text import some

LARGEST_TEXT_FILE = 1 << 20
_ENCODINGS = {
    "ascii": "UTF-8",
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
}


@dataclass(frozen=True)
class TextFile:
    """A file's text, its encoding, and a note on that unless it is UTF-8."""

    text: str
    encoding: str
    notes: list[str]


def read_text(path: Path, limit: int = LARGEST_TEXT_FILE) -> str:
    """Return the text of a file whose format must be Unicode, such as TOML or JSON."""
    file = read_text_file(path, limit)
    if not file.encoding.startswith("UTF"):
        line = re.split(r"[^\0-\x7f]", file.text, maxsplit=1)[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.")
    for note in file.notes:
        tell(note)
    return file.text


def read_text_file(path: Path, limit: int = LARGEST_TEXT_FILE) -> TextFile:
    """Return a file's text, with a line feed for any line ending."""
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
    text = re.sub(r"\r\n?", "\n", str(match))
    encoding = _ENCODINGS[match.encoding]
    note = f"Read {path} as {encoding}."
    if not encoding.startswith("UTF"):
        if not raw.decode(errors="ignore").isascii():  # one name would then have two spellings
            raise InputError(f"{path} is only partly UTF-8 text. Save all of it as UTF-8.")
        cells = dict.fromkeys(re.split(r"[\n\t,;|/\\]", text))
        shown = some(f"'{cell[:40]}'" for cell in cells if not cell.isascii())
        note += f" It has {shown}. If that is garbled, save the file as UTF-8."
    return TextFile(text, encoding, [] if encoding == "UTF-8" else [note])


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
