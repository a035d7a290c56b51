"""`data.rename`, which merges classes or gives them other names."""

from collections.abc import Iterable, Mapping

from fedmeadow.common.errors import suggest
from fedmeadow.common.names.spelling import class_key

REST = "*"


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
