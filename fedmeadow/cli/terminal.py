"""The one gate for all that a command prints. No control character in the text gets through.

Names come from users' files and from peers, and a terminal would obey the codes in them.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from fedmeadow.common.text import csv_line, escape_controls


class OutputClosedError(Exception):
    """Nobody reads the results any more, as after `| head`."""


def show(line: str) -> None:
    """A result, on stdout."""
    _write_result(escape_controls(line))


def show_lines(text: str) -> None:
    """A result of several lines. Whoever joins them escapes the line feeds in names."""
    _write_result(escape_controls(text, keep="\n"))


def show_csv(cells: Iterable[str]) -> None:
    """A file or a pipe gets line breaks and tabs as they are, so that a path stays true."""
    keep = "" if sys.stdout.isatty() else "\r\n\t"
    _write_result(csv_line(escape_controls(cell, keep) for cell in cells))


def say(line: str) -> None:
    """Progress or a note, on stderr."""
    _write_remark(escape_controls(line))


def say_lines(text: str) -> None:
    """Later lines are indented, so that none can pass for a message of its own."""
    _write_remark(escape_controls(text, keep="\n").replace("\n", "\n  "))


@contextmanager
def gating_libraries() -> Iterator[None]:
    """Warnings and log records quote names too."""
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


def _write_result(text: str) -> None:
    try:
        _write(text, sys.stdout)
    except BrokenPipeError:  # told apart here, since a socket's broken pipe is a failure
        raise OutputClosedError from None


def _write_remark(text: str) -> None:
    with suppress(OSError):  # progress that nobody reads must not cost a run
        _write(text, sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(f"{text}\n", end="", file=stream, flush=True)  # one write, as threads share it
    except OSError:
        # Python would try the unwritten rest again when it exits, and complain.
        with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
