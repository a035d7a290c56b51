"""Names of classes, sites and groups that may not mean what they spell."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches

from fedmeadow.common.text import some

MISSING = r"|nan|<na>|#?n/a|#nv|\\n|-{2,}|#[a-z/0]+[!?]"
# Each is also an ordinary name somewhere: a grade, a region, a sign.
_PERHAPS_MISSING = re.compile(
    r"none|null|nil|nat|-?inf|n\.?a\.?|missing|undefined|[-?.\u2013\u2014]"
)


def tidy_name(name: str) -> str:
    """macOS stores accents decomposed; a class is the same class on every system."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def class_key(name: str) -> str:
    """Case and spacing do not tell classes apart."""
    return tidy_name(name).casefold()


def number_key(name: str) -> str:
    """The same for 7, 007 and 7.0, and for p7 and p007; but not for 0.5 and 0.05."""
    whole = re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", class_key(name))
    return re.sub(r"(?<![\d.,])0+(?=\d)", "", whole)


def bare_key(name: str) -> str:
    """Also without markup, a full stop, full-width letters, or the choice of a hyphen."""
    text = re.sub(r"</?[a-zA-Z]+>|&nbsp;", "", unicodedata.normalize("NFKC", name))
    return number_key(re.sub(r"(?<=[^\W\d])[-_ ](?=\w)", "", text.strip(" *`").rstrip(".") or text))


def means_missing(name: str) -> bool:
    return bool(re.fullmatch(MISSING, class_key(name)))


def spellings(names: Iterable[str], key: Callable[[str], str]) -> list[str]:
    """Each set of names that share a key, in words."""
    alike: dict[str, set[str]] = defaultdict(set)
    for name in set(names):
        alike[key(name)].add(tidy_name(name))
    return sorted(
        " and ".join(f"'{n}'" for n in sorted(own)) for own in alike.values() if len(own) > 1
    )


def misspellings(key: str, others: Sequence[str]) -> list[str]:
    """Those of `others` that are probably meant to be the same as `key`."""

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


def note_merged(origin: object, kind: str, names: Iterable[str]) -> list[str]:
    merged = spellings(names, class_key)
    note = (
        f"In {origin}, these are read as one {kind}, since case does not count: "
        f"{some(merged, separator='; ')}. If they differ, rename one."
    )
    return [note] if merged else []


def note_missing(origin: object, kind: str, names: Iterable[str]) -> list[str]:
    doubtful = [
        f"'{name}'"
        for name in sorted(set(names))
        if means_missing(name) or _PERHAPS_MISSING.fullmatch(class_key(name))
    ]
    note = (
        f"In {origin}, {some(doubtful)} is read as a {kind} like any other. If it means that the "
        f"{kind} is not known, mend or remove those examples."
    )
    return [note] if doubtful else []
