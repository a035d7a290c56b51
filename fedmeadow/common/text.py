"""Lists, sizes and other people's words, as they are shown to a user."""

import re
from collections.abc import Iterable, Mapping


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


def csv_cell(value: object) -> str:
    """A spreadsheet would run text that begins like a formula. A plain number is none."""
    if isinstance(value, str) and re.match(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+@\t\r-]", value):
        return f"'{value}"
    return "" if value is None else spell(value)
