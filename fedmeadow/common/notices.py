"""What FedMeadow tells a user beside a result: one kind of message, with a severity.

Code that has something to say takes a `Notices` and adds to it. Whoever made that collector
decides where its notices go: to the terminal, into a summary, or into an error.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from fedmeadow.common.text import printable


class Severity(StrEnum):
    """How much a notice matters."""

    NOTE = "note"  # what was done, or how the input was read
    WARNING = "warning"  # what the scores would hide from a quick reader
    CAVEAT = "caveat"  # what changes the model or the meaning of a score; it is shown first
    DOUBT = "doubt"  # an ambiguous input, which a strict reading refuses


@dataclass(frozen=True)
class Notice:
    """One message to the user. A pydantic model stores several as a `list[Notice]`.

    Attributes:
        text: The message, in whole sentences.
        severity: How much it matters.
        settled_by: For a doubt, the key of the settings that makes it void once it is given.
    """

    text: str
    severity: Severity = Severity.NOTE
    settled_by: str = ""


class Notices:
    """A collector that keeps each notice once, in the order of arrival.

    Args:
        earlier: Notices to begin with. The listener does not hear them.
        listener: Is called with each new notice as it arrives.
    """

    def __init__(
        self, earlier: Iterable[Notice] = (), listener: Callable[[Notice], None] | None = None
    ) -> None:
        self._notices = dict.fromkeys(earlier)
        self._listener = listener

    def __iter__(self) -> Iterator[Notice]:
        return iter(tuple(self._notices))

    def __len__(self) -> int:
        return len(self._notices)

    def add(self, notice: Notice) -> None:
        """Keep a notice and pass it to the listener, unless it is here already."""
        if notice in self._notices:
            return
        self._notices[notice] = None
        if self._listener:
            self._listener(notice)

    def extend(self, notices: Iterable[Notice], prefix: str = "") -> None:
        """Add several notices, each with `prefix` before its text."""
        for notice in notices:
            self.add(Notice(prefix + notice.text, notice.severity, notice.settled_by))

    def note(self, *texts: str) -> None:
        """Say what was done, or how the input was read."""
        self.extend(Notice(text, Severity.NOTE) for text in texts)

    def warning(self, *texts: str) -> None:
        """Say what the scores would hide from a quick reader."""
        self.extend(Notice(text, Severity.WARNING) for text in texts)

    def caveat(self, *texts: str) -> None:
        """Say what changes the model or the meaning of a score."""
        self.extend(Notice(text, Severity.CAVEAT) for text in texts)

    def doubt(self, text: str, settled_by: str = "") -> None:
        """Say that an input is ambiguous. Giving the key `settled_by` makes the doubt void."""
        self.add(Notice(text, Severity.DOUBT, settled_by))

    def texts(self, *severities: Severity) -> list[str]:
        """Return the texts of these severities, or all texts if none is named."""
        return [notice.text for notice in self if not severities or notice.severity in severities]

    def take(self) -> list[str]:
        """Return all texts, and forget them."""
        texts = self.texts()
        self._notices.clear()
        return texts


# What training has to say, such as why a faster executor was not used. A worker has no terminal, so
# its node sends these along with its next reply.
UNSENT = Notices()


def logged() -> Notices:
    """Return a collector that logs its notices, for code that has no run to record them in."""
    return Notices(listener=lambda notice: tell(notice.text))


@lru_cache(maxsize=256)
def tell(text: str) -> None:
    """Log a text once in a process: to standard error, unless the program has set logging up."""
    logging.getLogger("fedmeadow").warning(printable(text, 2000))
