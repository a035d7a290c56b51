"""What the columns of a manifest or a table mean."""

import re
from collections.abc import Sequence

from fedmeadow.common.errors import InputError

TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev")
# The first of these that a source has is its test split.
TEST = ("test", "testing", *VALIDATION)

# Each meaning's headings, the preferred one first.
_HEADINGS = {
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


def find_column(origin: object, headings: Sequence[str], meaning: str) -> int | None:
    keys = [heading_key(heading) for heading in headings]
    for key in (key for key in _HEADINGS[meaning] if key in keys):
        if keys.count(key) > 1:
            raise InputError(f"{origin} has two columns '{headings[keys.index(key)]}'.")
        return keys.index(key)
    return None
