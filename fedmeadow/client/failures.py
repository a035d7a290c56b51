"""What a client tells the server of an error."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fedmeadow.client.site.site_log import site_log
from fedmeadow.client.state import StorageError
from fedmeadow.common.errors import (
    CellError,
    DeclarationError,
    ExperimentError,
    InputError,
    NotFiniteError,
    RunError,
    explain,
    raised_at,
)

_MOST_FRAMES = 3  # a reason has a few hundred characters


def describe_failure(error: Exception) -> str:
    """An outside method's author also gets the way through their own code, innermost last."""
    frames = list(traceback.walk_tb(error.__traceback__))
    packages = {_package_of_part(frame) for frame, _ in frames} - {"", "fedmeadow"}
    own = [one for one in frames if _package(one[0].f_globals.get("__name__", "")) in packages]
    if not own or isinstance(error, InputError | RunError):
        return explain(error)
    places = traceback.StackSummary.extract(own[-_MOST_FRAMES:])
    lines = (f'File "{at.filename}", line {at.lineno}, in {at.name}: {at.line}' for at in places)
    return f"{explain(error)[:200].rstrip('.')}. Traceback: {'; '.join(lines)}"


def told_to_server(error: Exception, hides_clients: bool = False) -> str:
    """Return what a real site says of an error, and put the rest in the site's own log.

    Any message may name a file or quote a cell, so only those that are known not to can leave.
    """
    if isinstance(error, ExperimentError):
        if error.reason != str(error):
            site_log().failure(str(error))
        return error.reason
    if isinstance(error, NotFiniteError) and not hides_clients:
        return str(error)
    site_log().failure(_with_place(error))
    return f"{_kind_of(error, hides_clients)} The cause is shown only at the site."


@contextmanager
def said_in_full() -> Iterator[None]:
    """Let the server hear the refusals of a step that takes no look at the data."""
    try:
        yield
    except ExperimentError:
        raise
    except InputError as error:
        raise ExperimentError(str(error)) from None


def _kind_of(error: Exception, hides_clients: bool) -> str:
    if isinstance(error, StorageError):
        return "It could not read or write a file in its state folder."
    if hides_clients:  # even the kind of a failure can depend on one example
        return "It failed."
    if isinstance(error, CellError):
        return "A cell of its table is no clear number."
    if isinstance(error, DeclarationError):
        return "Its values do not fit data.columns."
    if isinstance(error, InputError):
        return "Its data cannot be read, or does not fit the experiment."
    if isinstance(error, RunError):
        return "It failed."
    if isinstance(error, OSError) and error.errno:
        return f"Its system refused: {os.strerror(error.errno)}."
    return f"It met an unexpected {type(error).__name__}."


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
