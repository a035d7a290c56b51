"""Reading text as people save it, and wording lists and sizes."""

import codecs
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedmeadow.common.errors import InputError

LARGEST_TEXT_FILE = 1 << 20


def read_text(path: Path) -> str:
    """Read UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_TEXT_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > LARGEST_TEXT_FILE:
        raise InputError(f"{path} is larger than the limit of 1 MiB for this kind of file.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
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


def spell(value: object) -> str:
    """A setting's value as `--set` takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def printable(text: str, limit: int = 600) -> str:
    """A peer's words, safe for a terminal and a log."""
    return "".join(c if c.isprintable() else " " for c in text[:limit])


def check_name(name: str) -> str:
    """A site's name is also the name of a folder."""
    plain = name.isprintable() and name == name.strip(" .") and not set(name) & set('/\\:*?"<>|')
    if not (plain and 0 < len(name) <= 64):
        raise InputError(
            f"{name!r} cannot name a site. Use up to 64 characters that a folder's name may have."
        )
    return name
