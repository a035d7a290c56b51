"""What the columns of a manifest or a table mean."""

import re
from collections.abc import Sequence
from functools import lru_cache

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key

TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev")
# The first of these that a source has is its test split.
TEST = ("test", "testing", *VALIDATION)

# Each meaning's headings, the preferred one first.
USUAL_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "labels", "finelabel", "class", "category"),
    "image": ("image", "img"),
    "site": ("site", "client"),
    "split": ("split",),
    "group": ("patientid", "patient", "group"),
}


@lru_cache(maxsize=1 << 14)  # more than a table may have columns
def heading_key(heading: str) -> str:
    """Return a heading's letters and digits, by which it is known as a usual or a named one."""
    return re.sub(r"[\W_]+", "", class_key(heading))


def names_split(name: str, splits: Sequence[str] = TRAIN + TEST) -> bool:
    """Return whether the name is that of a split, as "test" and "Test_set" are."""
    return re.sub("(set|data|images|split)$", "", heading_key(name)) in splits


def usual_split(name: str) -> str:
    """Return which of "train", "test" and "val" the name means, or nothing."""
    usual = {"train": TRAIN, "test": TEST[:2], "val": VALIDATION}
    return next((split for split, names in usual.items() if names_split(name, names)), "")


@lru_cache(maxsize=4096)
def split_in(name: str) -> str:
    """Return the split that one of the name's words means, as in seg_train and TestLabels."""
    found = set(map(usual_split, words_of(name))) - {""}
    return found.pop() if len(found) == 1 else ""


def looks_like_id(heading: str, *nouns: str) -> bool:
    """Return whether the heading ends like lesion_id and PatientNr, or in one of `nouns`."""
    last = (words_of(heading) or [""])[-1]
    is_id = last in ("id", "uid", "no", "nr", "name", "code")
    return is_id or last in nouns or last.endswith(("number", "nummer"))


def words_of(name: str) -> list[str]:
    """Return the name's words in lower case. Digits, signs and a capital each end a word."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find_column(
    origin: object, headings: Sequence[str], meaning: str, named: str = ""
) -> int | None:
    """Return the place of the column that is `named`, or else of one with a usual heading."""
    keys = [heading_key(heading) for heading in headings]
    wanted = [heading_key(named)] if named else USUAL_HEADINGS[meaning]
    for key in filter(None, wanted):
        if keys.count(key) > 1:
            raise InputError(f"{origin} has two columns '{headings[keys.index(key)]}'.")
        if key in keys:
            return keys.index(key)
    return None
