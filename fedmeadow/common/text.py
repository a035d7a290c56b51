"""Lists, sizes and other people's words, as they are shown to a user."""

import csv
import io
import re
from collections.abc import Iterable, Mapping

from rich import filesize

# C0, DEL and C1; Unicode's line breaks and its controls that reorder text; and the surrogates that
# stand for a file name's undecodable bytes. Not joiners or wide spaces, which scripts need.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def some(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """Join the first `limit` items, and say how many more there are."""
    listed = list(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + more


def list_failures(failures: Mapping[str, str]) -> str:
    """Return a line that names the clients that failed, with each reason said once."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(failures.items()):
        by_reason.setdefault(reason.rstrip("."), []).append(name)
    return some((f"{some(names)}: {reason}" for reason, names in by_reason.items()), 3, "; ")


def size_in_words(count: float) -> str:
    """Return a number of bytes in decimal units, such as "1.7 GB"."""
    return filesize.decimal(round(count))


def percent(score: float | None, digits: int = 2) -> str:
    """Return a share as a percentage, such as "81.25 %", or "n/a" for None."""
    return "n/a" if score is None else f"{100 * score:.{digits}f} %"


def spell(value: object) -> str:
    """Return a setting's value as `--set` takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def printable(text: str, limit: int = 600) -> str:
    """Return the start of a peer's words, made safe for a terminal and a log."""
    return "".join(c if c.isprintable() else " " for c in text[:limit])


def escape_controls(text: str, keep: str = "") -> str:
    r"""Return the text as one safe line, in which ESC is \x1b, a line feed \n, and so on."""
    return _CONTROLS.sub(lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)


def csv_line(cells: Iterable[object]) -> str:
    """Return a line of CSV without its ending. A cell with a CR, an LF or a tab is quoted."""
    line = io.StringIO()
    quoted = "\t\r\n"
    # The writer quotes only those line breaks that its own terminator holds.
    csv.writer(line, lineterminator=quoted).writerow(map(csv_cell, cells))
    return line.getvalue().removesuffix(quoted)


def csv_cell(value: object) -> str:
    """Return a cell's text, with a quote before it if a spreadsheet would run it as a formula."""
    if isinstance(value, str) and re.match(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+@\t\r-]", value):
        return f"'{value}"
    return "" if value is None else spell(value)
