"""A source's own validation split. It never decides a class, a site or an image shape.

So a fault in it is no reason to refuse the source: the examples are left out, with a note.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from pydantic import BaseModel

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.labels.packed import packed
from fedmeadow.common.data.source import RawImage, Source, Split, as_text
from fedmeadow.common.names.spelling import class_key, number_key
from fedmeadow.common.text import some

UNKNOWN = -1


class Validation(BaseModel, frozen=True):
    """The examples that can be used."""

    rows: list[int] = []  # in the source's validation split
    labels: list[int] = []
    sites: list[str] = []  # by example, or empty
    groups: list[int] = []  # by example: the place of its group's first one


def labels_among(classes: Sequence[str], values: Iterable[object]) -> Array:
    """From names or numbers. What is not among `classes` is UNKNOWN."""
    index = {class_key(name): label for label, name in enumerate(classes)}

    def label(value: object) -> int:
        if isinstance(value, int | float):
            return int(value) if value in range(len(classes)) else UNKNOWN
        return index.get(class_key(as_text(value)), UNKNOWN)

    return np.array(list(map(label, values)), int)


def survey_validation(origin: str, source: Source) -> tuple[Validation, list[str]]:
    split = source.validation
    if not split:
        return Validation(), []
    others = [other for other in (source.train, source.test) if other]
    sites = {class_key(site) for other in others for site in other.sites}
    taken = {key for other in others for key in _group_keys(other)}
    count = len(split.labels)
    keys = _group_keys(split)
    own_sites = list(split.sites) if len(split.sites) == count else [""] * count
    faults = {
        "of a class that no other split has": split.labels == UNKNOWN
        if split.labels.ndim == 1
        else [False] * count,
        "of a site that no other split has": [
            bool(sites) and class_key(site) not in sites for site in own_sites
        ],
        "of a group that is also trained or tested on": [key in taken for key in keys]
        or [False] * count,
    }
    rows = np.flatnonzero(~np.any(list(faults.values()), axis=0)).tolist()
    firsts: dict[object, int] = {}
    kept = Validation(
        rows=rows,
        labels=packed(split.labels[rows]),
        sites=[own_sites[row] for row in rows] if sites else [],
        groups=[firsts.setdefault(keys[row] if keys else row, n) for n, row in enumerate(rows)],
    )
    reasons = [f"{np.sum(hit):,} {why}" for why, hit in faults.items() if np.any(hit)]
    return kept, [f"Left out of the validation split of {origin}: {some(reasons)}."] * bool(reasons)


def kept_images(split: Split, kept: Validation) -> Iterator[RawImage]:
    wanted = set(kept.rows)
    return (raw for row, raw in enumerate(split.images()) if row in wanted)


def _group_keys(split: Split) -> list[tuple[str, str]]:
    if len(split.groups) != len(split.labels):
        return []
    sites = split.sites if len(split.sites) == len(split.labels) else [""] * len(split.labels)
    return [(class_key(s), number_key(g)) for s, g in zip(sites, split.groups, strict=True)]
