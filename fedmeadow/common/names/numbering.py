"""One numbering for files that each store their own names for a column's numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.text import some

StoredNames = Mapping[Path, Sequence[str]]  # empty for a file that has none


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
