"""Matching the names of classes: between files that each number them, and to `data.rename`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.text import some

StoredNames = Mapping[Path, Sequence[str]]  # empty for a file that has none
REST = "*"  # in `data.rename`, all classes that it does not name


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


def new_names(classes: Iterable[str], rename: Mapping[str, str]) -> list[str]:
    """Return each class's new name. One that has a new name already is not among the rest."""
    new = {class_key(name): name for name in rename.values()}
    new |= {class_key(old): name for old, name in rename.items()}
    return [new.get(class_key(name), rename.get(REST, name)) for name in classes]


def unmatched(classes: Iterable[str], rename: Mapping[str, str]) -> list[str]:
    """Return a sentence on each old name that no class has, unless one has its new name."""
    held = {class_key(name): name for name in classes}
    return [
        f"data.rename: the data has no class '{old}'. {suggest(old, list(held.values())[:100])}"
        for old, new in rename.items()
        if old != REST and class_key(old) not in held and class_key(new) not in held
    ]
