"""The class whose scores lead, and for which a threshold is set."""

import re
from collections.abc import Sequence

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.spelling import class_key, number_key

_YES = frozenset({"yes", "y", "true", "positive", "pos", "+", "present"})
_NO = frozenset({"0", "no", "n", "false", "negative", "neg", "-", "absent", "other"})
_PAIRS = (("-1", "1"), ("-1", "+1"), ("f", "t"))  # these mean no and yes only beside each other


def positive_class(classes: Sequence[str], named: str, trained_on: Sequence[float]) -> int | None:
    """Return the class that is `named`, or else the evident one of two.

    Where neither of two is evident, it is the rarer in training, and of equals the second.
    """
    if named:
        keys = list(map(class_key, classes))
        if class_key(named) not in keys:
            hint = suggest(named, classes)
            raise InputError(f"evaluate.positive = '{named}' is not a class. {hint}")
        return keys.index(class_key(named))
    if len(classes) != 2:
        return None
    evident = evident_positive(classes)
    return int(trained_on[1] <= trained_on[0]) if evident is None else evident


def evident_positive(classes: Sequence[str]) -> int | None:
    """Return the one of two classes that any reader would call positive, if their names show it."""
    if len(classes) != 2:
        return None
    first, second = map(number_key, classes)
    first_affirms = _affirms(first, second)
    second_affirms = _affirms(second, first)
    if first_affirms == second_affirms:
        return None
    return 0 if first_affirms else 1


def _affirms(name: str, other: str) -> bool:
    """Whether `name` says yes where `other` says no.

    A 1 beside a 2 does not: many tables code an absent disease as 1, and a present one as 2.
    """
    is_negated = bool(re.fullmatch(rf"no[nt]?[-_ ]?{re.escape(name)}", other))
    return name in _YES or other in _NO or (other, name) in _PAIRS or is_negated
