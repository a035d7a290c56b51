"""Several holders' class names as one list."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from fedmeadow.common.data.source import check_class_count, class_key, index_classes
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.text import some

_MOST_COMPARED = 200  # of each holder's unshared names, against those it lacks


def agree_on_classes(
    held: Mapping[str, Sequence[str]], listed: Sequence[str], natural: bool
) -> tuple[list[str], list[str]]:
    """The classes, and notes on who lacks which.

    They are those `listed`, or else all that occur: in order of appearance, or in `natural`
    order unless all holders give the same.
    """
    keys = {holder: [class_key(name) for name in names] for holder, names in held.items()}
    shown: dict[str, str] = {}
    for name in listed or (name for names in held.values() for name in names):
        shown.setdefault(class_key(name), name)
    check_class_count("The federation", len(shown))
    if natural and not listed and len({tuple(own) for own in keys.values()}) > 1:
        shown = {class_key(name): name for name in index_classes(shown.values())[0]}
    holders = Counter(key for own in keys.values() for key in set(own))
    notes = []
    for holder, own in keys.items():
        if twice := [key for key, count in Counter(own).items() if count > 1]:
            raise InputError(f"{holder} gives two labels the same name, '{twice[0]}'.")
        if unknown := [name for name in held[holder] if class_key(name) not in shown]:
            raise InputError(
                f"{holder} has the class '{unknown[0]}', which is not among the agreed classes. "
                + suggest(unknown[0], shown.values())
            )
        present = set(own)
        lacking = [key for key in shown if key not in present]
        if len(keys) > 1 and not listed:
            _check_spelling(holder, own, [k for k in own if holders[k] == 1], lacking, shown)
        if lacking:
            notes.append(f"{holder} lacks the classes {some(shown[key] for key in lacking)}.")
    return list(shown.values()), notes


def _check_spelling(
    holder: str, own: list[str], alone: list[str], lacking: list[str], shown: Mapping[str, str]
) -> None:
    mend = "Classes are matched by name. Rename them, or list all of them in data.classes."
    if alone == own:
        raise InputError(
            f"{holder} shares no class name with the others: it has "
            f"{some(shown[key] for key in own)}, and they have "
            f"{some(shown[key] for key in lacking)}. {mend}"
        )
    for key in alone[:_MOST_COMPARED]:
        for near in get_close_matches(key, lacking[:_MOST_COMPARED], cutoff=0.85):
            # "grade 1" and "grade 2", or "type a" and "type b", differ on purpose.
            if re.sub(r"\d+|\b\w\b", "", key) != re.sub(r"\d+|\b\w\b", "", near):
                raise InputError(
                    f"{holder} alone has the class '{shown[key]}', and lacks the others' "
                    f"'{shown[near]}'. {mend}"
                )
