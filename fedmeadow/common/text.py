"""Reading text as people save it, and wording lists and sizes."""

import codecs
import hashlib
import re
from collections.abc import Iterable, Mapping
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


def some(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    listed = list(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + more


def list_failures(failures: Mapping[str, str]) -> str:
    """Clients and why they failed, each reason said once."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(failures.items()):
        by_reason.setdefault(reason.rstrip("."), []).append(name)
    return some((f"{some(names)}: {reason}" for reason, names in by_reason.items()), 3, "; ")


def size_in_words(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def percent(score: float | None, digits: int = 2) -> str:
    return "n/a" if score is None else f"{100 * score:.{digits}f} %"


def spell(value: object) -> str:
    """A setting's value as `--set` takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def printable(text: str, limit: int = 600) -> str:
    """A peer's words, safe for a terminal and a log."""
    return "".join(c if c.isprintable() else " " for c in text[:limit])


def check_name(name: str) -> str:
    """A real site's name is also the name of a folder."""
    if not _is_plain(name):
        raise InputError(
            f"{name!r} cannot name a site. Use up to 64 characters that a folder's name may have."
        )
    return name


def folder_name(name: str) -> str:
    """For a simulated client, whose name may be any text in the user's data."""
    if _is_plain(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:48]}-{digest}"


def csv_cell(value: object) -> str:
    """A spreadsheet would run text that begins like a formula. A plain number is none."""
    if isinstance(value, str) and re.match(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+@\t\r-]", value):
        return f"'{value}"
    return "" if value is None else spell(value)


def _is_plain(name: str) -> bool:
    plain = name.isprintable() and name == name.strip(" .") and not set(name) & set('/\\:*?"<>|')
    return plain and 0 < len(name) <= 64
