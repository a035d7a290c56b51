"""Matching the names of classes: between files that each number them, and to `data.rename`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.spelling import class_key, tidy_name
from fedmeadow.common.names.words import NO, YES
from fedmeadow.common.text import some

StoredNames = Mapping[Path, Sequence[str]]  # empty for a file that has none
REST = "*"  # in `data.rename`, all classes that it does not name
_LONGEST_SYMBOL = 2  # letters


def check_same_numbers(stored: StoredNames, mend: str) -> None:
    """Refuse files that give one name two numbers, with `mend` as the advice."""
    seen: dict[str, tuple[int, Path]] = {}
    for file, names in stored.items():
        for key, number in {class_key(name): n for n, name in enumerate(names)}.items():
            first, other = seen.setdefault(key, (number, file))
            if first != number:
                raise InputError(
                    f"'{names[number]}' has the number {first} in {other}, and {number} in "
                    f"{file}. {mend}"
                )


def match_by_name(stored: StoredNames) -> tuple[list[str], dict[Path, list[int]]]:
    """Return all names, the first file's first, and new numbers for each file that needs any."""
    first = next(iter(stored))
    names = list(stored[first])
    if not all(stored.values()):
        check_same_numbers(stored, "Some files name no numbers. Save all with the same names.")
    keys = [class_key(name) for name in names]
    renumbered = {}
    for file, given in stored.items():
        if not names or [class_key(name) for name in given] == keys[: len(given)]:
            continue
        if {class_key(name) for name in given}.isdisjoint(keys):
            raise InputError(
                f"{file} names its numbers {some(given)}, and {first} {some(stored[first])}. Save "
                "all files with the same names or, if the labels' numbers agree, add classes.txt."
            )
        for name in given:
            if class_key(name) not in keys:
                names.append(name)
                keys.append(class_key(name))
        renumbered[file] = [keys.index(class_key(name)) for name in given]
    return names, renumbered


def case_may_matter(name: str, other: str) -> bool:
    """Say whether two names differ only in the case of symbols, as Rh C and Rh c or AA and Aa."""
    if class_key(name) != class_key(other) or class_key(name) in (*YES, *NO):
        return False
    words, other_words = (re.findall(r"[^\W_]+", tidy_name(text)) for text in (name, other))
    differing = set(words) ^ set(other_words)
    return bool(differing) and all(
        word.isalpha() and len(word) <= _LONGEST_SYMBOL for word in differing
    )


def new_names(
    classes: Iterable[str], rename: Mapping[str, str], any_case: bool = False
) -> list[str]:
    """Return each class's new name. One that has a new name already is not among the rest.

    Case counts where it may matter, unless a name is to match in `any_case`.
    """
    entries = defaultdict[str, list[tuple[str, str]]](list)
    for old, new in (*((name, name) for name in rename.values()), *rename.items()):
        entries[class_key(old)].append((old, new))
    renamed = []
    for name in classes:
        fitting = [
            new
            for old, new in entries[class_key(name)]
            if any_case or not case_may_matter(old, name)
        ]
        renamed.append(fitting[-1] if fitting else rename.get(REST, name))
    return renamed


def unmatched(
    classes: Iterable[str], rename: Mapping[str, str], any_case: bool = False
) -> list[str]:
    """Return a sentence on each old name that no class has, unless one has its new name."""
    names = list(dict.fromkeys(classes))

    def is_held(wanted: str) -> bool:
        alike = (name for name in names if class_key(name) == class_key(wanted))
        return any(any_case or not case_may_matter(wanted, name) for name in alike)

    return [
        f"data.rename: the data has no class '{old}'. {suggest(old, names[:100])}"
        for old, new in rename.items()
        if old != REST and not is_held(old) and not is_held(new)
    ]
