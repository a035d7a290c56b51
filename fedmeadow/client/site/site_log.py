"""A real site's own log. What is said here never leaves the site."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from fedmeadow.common.text import escape_controls


def _warn(text: str) -> None:
    # Flower's logger would not do, since `join` silences it.
    logging.getLogger("fedmeadow").warning(escape_controls(text))


@dataclass(frozen=True)
class SiteLog:
    """Where a site says what it finds in its data, and why a step has failed."""

    note: Callable[[str], None] = _warn
    failure: Callable[[str], None] = _warn


_current: ContextVar[SiteLog] = ContextVar("site log")


def site_log() -> SiteLog:
    """Return the log that `join` has set, or else one that writes to Python's logging."""
    return _current.get(SiteLog())


@contextmanager
def logging_to(log: SiteLog) -> Iterator[None]:
    """Let `site_log` return `log` in this thread."""
    token = _current.set(log)
    try:
        yield
    finally:
        _current.reset(token)
