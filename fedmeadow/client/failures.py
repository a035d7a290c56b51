"""What a client tells the server of an error."""

import traceback
from types import FrameType

from fedmeadow.client.state import StorageError
from fedmeadow.common.errors import InputError, PrivacyError, RunError, explain
from fedmeadow.common.notices import tell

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


def told_to_server(error: Exception) -> Exception:
    """Under `[privacy]`. An error may name a file or a value, so it is said at the site."""
    if isinstance(error, PrivacyError | StorageError):
        return error
    tell(explain(error))
    return RunError("It failed. Under [privacy] the cause is shown only at the site.")


def _package_of_part(frame: FrameType) -> str:
    from fedmeadow.strategies.contract.part import Part

    part = frame.f_locals.get("self")
    return _package(type(part).__module__) if isinstance(part, Part) else ""


def _package(module: str) -> str:
    return module.partition(".")[0]
