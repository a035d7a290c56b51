"""Several holders' class names as one list."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedmeadow.common.data.source import check_class_count, index_classes
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.spelling import (
    bare_key,
    class_key,
    misspellings,
    note_merged,
    note_missing,
    number_key,
    spellings,
)
from fedmeadow.common.text import some

_MOST_COMPARED = 200  # of each holder's unshared names, against those it lacks
_MEND = "Classes are matched by name. Rename them, or list all of them in data.classes."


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
    if not listed:
        _check_numbers(held)
    holders = Counter(key for own in keys.values() for key in set(own))
    notes = []
    for holder, own in keys.items():
        twice = [key for key, count in Counter(own).items() if count > 1]
        if twice:
            raise InputError(f"{holder} gives two labels the same name, '{twice[0]}'.")
        unknown = [name for name in held[holder] if class_key(name) not in shown]
        if unknown:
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
    if not listed:
        notes += _note_doubts(held, shown)
    return list(shown.values()), notes


def agree_on_task(several: Mapping[str, bool]) -> bool:
    """Whether the holders' examples have several labels."""
    if len(set(several.values())) > 1:
        multi, single = (some(k for k in several if several[k] == kind) for kind in (True, False))
        raise InputError(
            f"The examples of {multi} have several labels, and those of {single} one each. To read "
            'them all as findings, set data.task = "multi-label".'
        )
    return any(several.values())


def check_sites_spelling(held: Mapping[str, Sequence[str]]) -> None:
    """For the sites within one source, which may well each have classes of their own."""
    shown = {class_key(name): name for names in held.values() for name in names}
    keys = {site: {class_key(name) for name in names} for site, names in held.items()}
    holders = Counter(key for own in keys.values() for key in own)
    for site, own in keys.items():
        alone = sorted(key for key in own if holders[key] == 1)
        if alone:
            _check_near(site, alone, [key for key in shown if key not in own], shown)


def _check_numbers(held: Mapping[str, Sequence[str]]) -> None:
    firsts: dict[str, tuple[str, str]] = {}
    for holder, name in ((holder, name) for holder, names in held.items() for name in names):
        other, first = firsts.setdefault(number_key(name), (holder, name))
        if class_key(first) != class_key(name):
            also = "also" if other == holder else f"{holder} has"
            raise InputError(
                f"{other} has the class '{first}', and {also} '{name}': one number, written in "
                f"two ways. {_MEND}"
            )


def _note_doubts(held: Mapping[str, Sequence[str]], shown: Mapping[str, str]) -> list[str]:
    notes = note_merged("the data", "class", (name for names in held.values() for name in names))
    keys = list(shown)[:_MOST_COMPARED]
    alike = spellings(shown.values(), bare_key) + [
        f"'{shown[near]}' and '{shown[key]}'"
        for place, key in enumerate(keys)
        for near in misspellings(key, keys[:place])
        if bare_key(near) != bare_key(key)
    ]
    if alike:
        notes.append(
            f"These classes have nearly the same name: {some(alike, separator='; ')}. If that is "
            "a slip, rename one."
        )
    return notes + note_missing("the data", "class", shown.values())


def _check_spelling(
    holder: str, own: list[str], alone: list[str], lacking: list[str], shown: Mapping[str, str]
) -> None:
    if alone == own:
        raise InputError(
            f"{holder} shares no class name with the others: it has "
            f"{some(shown[key] for key in own)}, and they have "
            f"{some(shown[key] for key in lacking)}. {_MEND}"
        )
    _check_near(holder, alone, lacking, shown)


def _check_near(
    holder: str, alone: list[str], lacking: list[str], shown: Mapping[str, str]
) -> None:
    for key in alone[:_MOST_COMPARED]:
        for near in misspellings(key, lacking[:_MOST_COMPARED]):
            raise InputError(
                f"{holder} alone has the class '{shown[key]}', and lacks the others' "
                f"'{shown[near]}'. {_MEND}"
            )
