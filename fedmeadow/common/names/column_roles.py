"""What the columns of a manifest or a table mean."""

import re
from collections.abc import Sequence
from functools import lru_cache

from fedmeadow.common.errors import InputError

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


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()


def names_split(name: str, splits: Sequence[str] = TRAIN + TEST) -> bool:
    """Whether `name` is like "test" or "Test_set"."""
    return re.sub("(set|data|images|split)$", "", heading_key(name)) in splits


def usual_split(name: str) -> str:
    """One of "train", "test" and "val", or empty."""
    usual = {"train": TRAIN, "test": TEST[:2], "val": VALIDATION}
    return next((split for split, names in usual.items() if names_split(name, names)), "")


@lru_cache(maxsize=4096)
def split_in(name: str) -> str:
    """The split that one of its words names, as in seg_train and TestLabels."""
    found = set(map(usual_split, words_of(name))) - {""}
    return found.pop() if len(found) == 1 else ""


def looks_like_id(heading: str, *nouns: str) -> bool:
    """Whether it ends like lesion_id and PatientNr, or in one of `nouns`."""
    last = (words_of(heading) or [""])[-1]
    return last in (*nouns, "id", "uid", "no", "nr", "name", "code") or last.endswith(
        ("number", "nummer")
    )


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find_column(
    origin: object, headings: Sequence[str], meaning: str, named: str = ""
) -> int | None:
    """The column that is `named`, or else one with a usual heading."""
    keys = [heading_key(heading) for heading in headings]
    wanted = [heading_key(named)] if named else USUAL_HEADINGS[meaning]
    for key in (key for key in wanted if key and key in keys):
        if keys.count(key) > 1:
            raise InputError(f"{origin} has two columns '{headings[keys.index(key)]}'.")
        return keys.index(key)
    return None
