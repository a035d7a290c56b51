"""The one gate for all that a command prints. No control character in the text gets through.

Names come from users' files and from peers, and a terminal would obey the codes in them.
"""

import logging
import os
import select
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from fedmeadow.common.text import csv_line, escape_controls


def show(line: str) -> None:
    """Print one line of a result on stdout."""
    _write(escape_controls(line), sys.stdout)


def show_lines(text: str) -> None:
    """Print a result of several lines. Whoever joins them escapes the line feeds in names."""
    _write(escape_controls(text, keep="\n"), sys.stdout)


def show_csv(cells: Iterable[str]) -> None:
    """Print a line of CSV. A file or a pipe gets line breaks and tabs, so a path stays true."""
    keep = "" if sys.stdout.isatty() else "\r\n\t"
    _write(csv_line(escape_controls(cell, keep) for cell in cells), sys.stdout)


def say(line: str) -> None:
    """Print progress or a notice on stderr."""
    _write_progress(escape_controls(line))


def say_lines(text: str) -> None:
    """Print on stderr, with later lines indented so that none passes for a message of its own."""
    _write_progress(escape_controls(text, keep="\n").replace("\n", "\n  "))


@contextmanager
def gating_libraries() -> Iterator[None]:
    """Escape the warnings and the log records of libraries, which quote names too."""
    make_record = logging.getLogRecordFactory()
    show_warning = warnings.showwarning

    def make_escaped_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        with suppress(TypeError, ValueError):  # logging itself reports a wrong format
            record.msg = escape_controls(record.getMessage())
            record.args = ()
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
            record.exc_text = escape_controls(trace, keep="\n")
        return record

    def say_warning(message: Warning | str, *_place: Any, **_more: Any) -> None:
        say_lines(f"Warning: {message}")

    logging.setLogRecordFactory(make_escaped_record)
    warnings.showwarning = say_warning
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.showwarning = show_warning


def output_is_closed() -> bool:
    """Say whether nobody reads the results any more, as after `| head`, and if so drop the rest."""
    with suppress(OSError):  # stdout may be no real file
        pipe = select.poll()
        pipe.register(sys.stdout, select.POLLERR)
        if pipe.poll(0):
            _discard(sys.stdout)
            return True
    return False


def shares_output() -> bool:
    """Say whether results and progress go to one place, such as a terminal or a log."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:  # they may be no real files
        return False


def _write_progress(text: str) -> None:
    try:
        _write(text, sys.stderr)
    except OSError:  # progress that nobody reads must not cost a run
        _discard(sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    print(f"{text}\n", end="", file=stream, flush=True)  # one write, as threads share it


def _discard(stream: TextIO) -> None:
    """Send a stream nowhere. Python would try its unwritten rest again on exit, and complain."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
