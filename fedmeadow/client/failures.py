"""What a client tells the server of an error."""

import traceback
from types import FrameType

from fedmeadow.common.errors import InputError, RunError, explain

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


def _package_of_part(frame: FrameType) -> str:
    from fedmeadow.strategies.contract.part import Part

    part = frame.f_locals.get("self")
    return _package(type(part).__module__) if isinstance(part, Part) else ""


def _package(module: str) -> str:
    return module.partition(".")[0]
