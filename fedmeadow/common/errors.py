"""The errors that users see."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """The experiment, its data or its folder is wrong. The message names the cause."""


class ExperimentError(InputError):
    """The experiment cannot run here, for a `reason` that holds no data and no path.

    A real site tells the server that reason, and keeps the `detail` to itself.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} {detail}".rstrip())
        self.reason = reason


class PrivacyError(ExperimentError):
    """Privacy forbids what was asked. The reason does not depend on anyone's data."""


class NoSuchColumnError(InputError):
    """A source lacks the column that a key names for this `meaning`, such as the label."""

    def __init__(self, message: str, meaning: str = "") -> None:
        super().__init__(message)
        self.meaning = meaning


class CellError(InputError):
    """A table's cell is no clear number. The message quotes it."""


class DeclarationError(InputError):
    """A table's values do not fit what `data.columns` declares."""


class ColumnError(InputError):
    """A table's column is in another unit or code somewhere, or gives the label away."""


class RunError(RuntimeError):
    """A run that started could not finish."""


class UnfitError(RunError):
    """The clients refuse this experiment, or have too little data for it. Another may yet run."""


class NotFiniteError(RunError):
    """A model's outputs are not finite. The server knows this failure by its message."""


class WorkerLostError(RunError):
    """A simulation's worker process died."""


def import_extra(module: str, extra: str, user: str) -> Any:
    """Import a module of an optional extra, or say that the feature `user` needs that extra."""
    try:
        return import_module(module)
    except ImportError as error:
        reason = f"{user} needs an extra: pip install 'fedmeadow[{extra}]'."
        raise ExperimentError(reason, f"({error})") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or all if none is near."""
    known = sorted(choices)
    nearest = get_close_matches(word.lower().replace("_", "-"), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def explain(error: BaseException) -> str:
    """Return the error's message, with the name of its type unless the error is one of ours."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def raised_at(error: BaseException) -> str:
    """Return the place where a caught error was raised, as FILE:LINE."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return f"{frame.f_code.co_filename}:{line}"


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Turn an error in the user's code of this name into an InputError that says where it was."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed at {raised_at(error)}: {explain(error)}") from error
