"""The class whose scores lead, and for which a threshold is set."""

from collections.abc import Sequence

from fedmeadow.common.data.spelling import class_key
from fedmeadow.common.errors import InputError, suggest


def positive_class(classes: Sequence[str], named: str, trained_on: Sequence[float]) -> int | None:
    """The one that is `named`, or of two the rarer in training, or of equals the second."""
    if not named:
        return int(trained_on[1] <= trained_on[0]) if len(classes) == 2 else None
    if class_key(named) not in (keys := list(map(class_key, classes))):
        raise InputError(f"evaluate.positive = '{named}' is not a class. {suggest(named, classes)}")
    return keys.index(class_key(named))
