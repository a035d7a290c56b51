"""One numbering for files that each store their own names for a column's numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.text import some

StoredNames = Mapping[Path, Sequence[str]]  # empty for a file that has none


def check_same_numbers(stored: StoredNames, mend: str) -> None:
    """For when the numbers must be taken as they are."""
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
    """All names, the first file's first; and the new numbers of each file that needs any."""
    first, names = next((file, list(own)) for file, own in stored.items())
    if not all(stored.values()):
        check_same_numbers(stored, "Some files name no numbers. Save all with the same names.")
    keys = [class_key(name) for name in names]
    renumbered = {}
    for file, own in stored.items():
        if not names or [class_key(name) for name in own] == keys[: len(own)]:
            continue
        if {class_key(name) for name in own}.isdisjoint(keys):
            raise InputError(
                f"{file} names its numbers {some(own)}, and {first} {some(stored[first])}. Save "
                "all files with the same names or, if the labels' numbers agree, add classes.txt."
            )
        for name in own:
            if class_key(name) not in keys:
                names.append(name)
                keys.append(class_key(name))
        renumbered[file] = [keys.index(class_key(name)) for name in own]
    return names, renumbered
