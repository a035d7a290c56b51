"""Which spellings are one name.

Two names are the same if their keys are. Every key begins with `class_key`, and then ignores more,
as far as is safe for its kind of name. Only files differ, since their file system decides. Stored
models find their columns, categories and classes by these keys, so the keys must not change.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache

from fedmeadow.common.names.words import (
    MISSING_CELL,
    MISSING_NAME,
    NO,
    PERHAPS_MISSING,
    YES,
)
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_WHOLE_NUMBER = re.compile(r"([-+]?)0*(\d+?)(?:[.,]0+)?")


def tidy_name(name: str) -> str:
    """Return the name with single spaces, and with the accents composed that macOS takes apart."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def class_key(name: str) -> str:
    """Return the key of a class or a site, in which case and spacing do not count."""
    return tidy_name(name).casefold()


def number_key(name: str) -> str:
    """Return a key that is the same for 7, 007 and 7.0, and for p7 and p007."""
    whole = re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", class_key(name))
    return re.sub(r"(?<![\d.,])0+(?=\d)", "", whole)


def bare_key(name: str) -> str:
    """Return `number_key` without markup, a full stop, or the choice of a hyphen."""
    text = re.sub(r"</?[a-zA-Z]+>|&nbsp;", "", _plain_letters(name))
    text = text.strip(" *`").rstrip(".") or text
    return number_key(re.sub(r"(?<=[^\W\d])[-_ ](?=\w)", "", text))


@lru_cache(maxsize=2**14)  # a wide table asks for each heading's many times
def column_key(heading: str) -> str:
    """Return the key by which files and models match a column. An underscore is a space."""
    return class_key(_plain_letters(heading.replace("_", " "))) or heading


def category_key(name: str) -> str:
    """Return a key that is the same for Yes, y and 1, and for 007, 7 and 7.0."""
    key = class_key(_plain_letters(name))
    if key in YES or key in NO:
        return str(int(key in YES))
    number = _WHOLE_NUMBER.fullmatch(key)
    return "".join(number.groups()) if number else key


def file_key(name: str) -> str:
    """Return a key that is the same for names that macOS or Windows may take for one file."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def _plain_letters(name: str) -> str:
    """Return the name with ordinary letters for full-width ones, ligatures and the like."""
    return unicodedata.normalize("NFKC", name)


def means_missing(name: str) -> bool:
    """Return whether a name is empty, or what a program writes for a gap, such as #N/A."""
    return bool(re.fullmatch(MISSING_NAME, class_key(name)))


def is_missing(cell: str) -> bool:
    """Return whether a table's cell for a label, site or group is a gap, typed ones included."""
    return bool(re.fullmatch(MISSING_CELL, class_key(cell)))


def spellings(names: Iterable[str], key: Callable[[str], str]) -> list[str]:
    """Return each set of names that share a key, in words."""
    by_key: dict[str, set[str]] = defaultdict(set)
    for name in set(names):
        by_key[key(name)].add(tidy_name(name))
    return sorted(
        " and ".join(f"'{name}'" for name in sorted(alike))
        for alike in by_key.values()
        if len(alike) > 1
    )


def misspellings(key: str, others: Sequence[str]) -> list[str]:
    """Return those of `others` that are probably meant to be the same as `key`."""

    def stem(name: str) -> str:
        # "grade 1" and "grade 2", or "type a" and "type b", differ on purpose.
        return re.sub(r"\d+|\b\w\b", "", name)

    def negates(name: str, plain: str) -> bool:
        return bool(re.fullmatch(rf"(a|ab|i[mn]|un|no[nt]?)[\W_]?{re.escape(plain)}", name))

    return [
        near
        for near in get_close_matches(key, others, cutoff=0.85)
        if stem(key) != stem(near) and not (negates(key, near) or negates(near, key))
    ]


def note_merged(origin: object, kind: str, names: Iterable[str], notices: Notices) -> None:
    """Note the names that differ only in case."""
    merged = spellings(names, class_key)
    if merged:
        notices.note(
            f"In {origin}, these are read as one {kind}, since case does not count: "
            f"{some(merged, separator='; ')}. If they differ, rename one."
        )


def note_missing(origin: object, kind: str, names: Iterable[str], notices: Notices) -> None:
    """Note the names that may stand for a gap."""
    doubtful = [name for name in sorted(set(names)) if re.match(PERHAPS_MISSING, class_key(name))]
    if doubtful:
        shown = some(f"'{name}'" for name in doubtful)
        notices.note(
            f"In {origin}, {shown} is read as a {kind} like any other. If it means that the {kind} "
            "is not known, mend or remove those examples."
        )
