"""What a client tells the server of an error."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fedmeadow.client.site.site_log import site_log
from fedmeadow.client.state import StorageError
from fedmeadow.common.errors import (
    ExperimentError,
    InputError,
    RunError,
    explain,
    raised_at,
)
from fedmeadow.common.privacy.disclosure import OPEN, Disclosure

_MOST_FRAMES = 3  # a reason has a few hundred characters


def describe_failure(error: Exception) -> str:
    """Return an error in words. An outside method's author also gets the way through their code."""
    frames = list(traceback.walk_tb(error.__traceback__))
    packages = {_package_of_part(frame) for frame, _ in frames} - {"", "fedmeadow"}
    theirs = [
        (frame, line)
        for frame, line in frames
        if _package(frame.f_globals.get("__name__", "")) in packages
    ]
    if not theirs or isinstance(error, InputError | RunError):
        return explain(error)
    places = traceback.StackSummary.extract(theirs[-_MOST_FRAMES:])
    lines = (f'File "{at.filename}", line {at.lineno}, in {at.name}: {at.line}' for at in places)
    return f"{explain(error)[:200].rstrip('.')}. Traceback: {'; '.join(lines)}"


def told_to_server(error: Exception, disclosure: Disclosure = OPEN) -> str:
    """Return what a real site says of an error, and put the rest in the site's own log.

    Any message may name a file or quote a cell, so only those that are known not to can leave.
    """
    if isinstance(error, ExperimentError):
        if error.reason != str(error):
            site_log().failure(str(error))
        return error.reason
    if disclosure.may_quote(error):
        return str(error)
    site_log().failure(_with_place(error))
    if isinstance(error, StorageError):
        kind = "It could not read or write a file in its state folder."
    else:
        kind = disclosure.of_failure(error)
    return f"{kind} The cause is shown only at the site."


@contextmanager
def said_in_full() -> Iterator[None]:
    """Let the server hear the refusals of a step that takes no look at the data."""
    try:
        yield
    except ExperimentError:
        raise
    except InputError as error:
        raise ExperimentError(str(error)) from None


def _with_place(error: Exception) -> str:
    """Describe the error, and say where it was raised unless it is one of ours."""
    if isinstance(error, InputError | RunError) or not error.__traceback__:
        return describe_failure(error)
    return f"{describe_failure(error)} (raised at {raised_at(error)})"


def _package_of_part(frame: FrameType) -> str:
    from fedmeadow.strategies.contract.part import Part

    part = frame.f_locals.get("self")
    return _package(type(part).__module__) if isinstance(part, Part) else ""


def _package(module: str) -> str:
    return module.partition(".")[0]
