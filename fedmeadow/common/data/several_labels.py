"""Labels that join several findings. Each combination would become a class of its own."""

import re
from collections.abc import Collection, Sequence

from fedmeadow.common.data.spelling import class_key
from fedmeadow.common.errors import InputError

UNSUPPORTED = "FedMeadow trains on one label an image, and does not support several."
_JOINS = (r"\s*;\s*", r"\s*,\s*", r"\s+")
_WEAK_JOINS = (r"\s*[+&/]\s*", r"\s+and\s+")  # also within one name, such as the grade 3+4


def check_single_labels(origin: str, classes: Sequence[str], known: Collection[str]) -> None:
    names = {class_key(name): name for name in classes}
    joined = [key for key in names if re.search(r"\w\s*\|\s*\w|^\[.*,.*\]$", key)]
    for join in (*_JOINS, *_WEAK_JOINS):
        parts = {key: set(re.split(join, key)) for key in names}
        # More classes than words: they are combinations, even if no word ever stands alone.
        combined = join in _JOINS and len(names) > len(set().union(*parts.values()))
        combined = combined and len(set(map(len, parts.values()))) > 1
        joined += [
            key for key, own in parts.items() if len(own) > 1 and (combined or own <= names.keys())
        ]
    for key in (key for key in joined if key not in known):
        raise InputError(
            f"{origin} has several labels an image, as in '{names[key]}'. {UNSUPPORTED} Name a "
            "column that holds one finding with data.label-column. If each of these really is one "
            "class, list them all in data.classes, or map them with data.rename."
        )
