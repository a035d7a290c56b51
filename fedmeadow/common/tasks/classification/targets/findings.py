"""Each example has any number of findings: how labels show that, and how they are read."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.cells import as_text, name_in_cell
from fedmeadow.common.names.spelling import (
    class_key,
    is_missing,
    means_missing,
    tidy_name,
)
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.classification.targets.measurements import measurement_doubt
from fedmeadow.common.tasks.classification.targets.named import (
    Held,
    NamedTargets,
    index_names,
    places_among,
)
from fedmeadow.common.tasks.labels import LabelForm, Labels, known_labels
from fedmeadow.common.text import some

MOST_FINDINGS = 1000
_EXPECTED_CASES = 10  # by chance, a site has none of so many once in 20,000 times
_MOST_TRIED = 50  # findings against which each column of a table is tried
_BAR = r"\s*\|\s*"
_PRINTED_LIST = re.compile(r"\[(.*)\]", re.DOTALL)  # as Python and JSON print one
_JOINS = (r"\s*;\s*", r"\s*,\s*")
# These also stand within one name, such as "basal cell carcinoma" or the grade 3+4.
_SPACES = r"\s+"
_WEAK_JOINS = (r"\s*[+&/]\s*", r"\s+and\s+")
_NOTHING = re.compile(r"|none|no[ _-]?findings?")


class Findings(NamedTargets):
    """A row of uint8 for each example, with 1 for each finding that it has."""

    task = "multi-label"
    described = "several labels"
    stratum = "finding"
    plural = "findings"
    joins_cells = True

    @classmethod
    def is_asked_for(cls, data: Data) -> bool:
        has_columns = isinstance(data.label_column, list)
        return data.task == cls.task or bool(data.label_separator) or has_columns

    @classmethod
    def is_shown_by(cls, labels: Labels, data: Data) -> bool:
        if any(isinstance(cell, list) for cell in labels.cells):
            marks = _rows_of_marks(labels)
            sizes = map(len, _lists(labels)) if marks is None else marks.sum(1)
            return set(sizes) != {1}
        texts = {cell for cell in labels.cells if isinstance(cell, str)}
        return bool(_separator_in(texts, data)) and not measurement_doubt(labels)

    @classmethod
    def read(cls, labels: Labels, data: Data, notices: Notices) -> Self:
        are_lists = any(isinstance(cell, list) for cell in labels.cells)
        marks = _rows_of_marks(labels) if are_lists else None
        if marks is not None:
            names = _names_of_places(labels, marks.shape[1])
        elif are_lists:
            sets = [[_name_of(item, labels) for item in items] for items in _lists(labels)]
            names, marks = _marks_of_sets(labels, sets, notices)
        else:
            names, marks = _marks_of_sets(labels, _split_cells(labels, data), notices)
        nothing = int((~marks.any(1)).sum())
        if nothing:
            notices.note(f"{nothing:,} examples of {labels.origin} have none of its findings.")
        return cls(names, marks)

    def renumbered(self, places: Sequence[int], names: list[str]) -> Self:
        marks = np.zeros((len(self), len(names)), np.uint8)
        for column, place in enumerate(places):
            marks[:, place] |= self.values[:, column]
        return replace(self, names=names, values=marks)

    def settled(self, origin: str, data: Data, notices: Notices) -> Self:
        """A finding that is renamed to "none" is left out."""
        if not data.label_separator:
            check_not_joined(origin, self.names, known_labels(data))
        targets = super().settled(origin, data, notices)
        unwanted = {new for new in data.rename.values() if _NOTHING.fullmatch(class_key(new))}
        kept = [data.as_0_3 or name not in unwanted for name in targets.names]
        names = list(compress(targets.names, kept))
        targets = replace(targets, names=names, values=targets.values[:, kept])
        if targets.names:
            return targets
        if not data.classes:
            raise InputError(f"{origin} has no finding at all. List them in data.classes.")
        return targets.among(data.classes)

    @classmethod
    def unrecorded(
        cls, names: Sequence[str], held: Held, counts: Mapping[str, Mapping[int, int]]
    ) -> Iterator[str]:
        """A site that never looked for a finding would teach the model that it is absent."""
        keys = {site: set(map(class_key, site_names)) for site, site_names in held.items()}
        for place, name in enumerate(names):
            if counts:
                lacking = _without_cases(place, counts)
            else:
                lacking = [site for site in keys if class_key(name) not in keys[site]]
            if lacking:
                yield (
                    f"The finding '{name}' never occurs at {some(lacking)}. If it is not recorded "
                    "there, the model learns to miss it, so leave it out with data.rename = "
                    f'{{ {json.dumps(name, ensure_ascii=False)} = "none" }}, or leave out the '
                    "site. If it is truly absent, list all the findings in data.classes."
                )

    @classmethod
    def counts_among(
        cls, counts: Mapping[int, int], held: Sequence[str], names: Sequence[str]
    ) -> dict[int, int]:
        """A finding that the site does not name is absent from all its examples."""
        if not counts:
            return {}
        places = places_among(held, names)
        examples = sum(counts.values()) // len(places)
        moved = {2 * places[cell // 2] + cell % 2: count for cell, count in counts.items()}
        return moved | {2 * place: examples for place in range(len(names)) if place not in places}

    def counts(self) -> Array:
        return np.asarray(self.values.sum(0, dtype=np.int64))

    def blind_strata(self) -> Array:
        """The first finding that is present counts."""
        return np.asarray(self.values.argmax(1))

    def groupings(self) -> list[Array]:
        return list(self.values.T[:_MOST_TRIED])

    def as_text(self) -> list[str]:
        return ["|".join(compress(self.names, marks)) for marks in self.values.tolist()]

    def overview(self, tested: Self) -> dict[str, str]:
        task = {"Task": "multi-label: an example has any number of findings"}
        return task | super().overview(tested)


def _without_cases(place: int, counts: Mapping[str, Mapping[int, int]]) -> list[str]:
    """Return the sites with no case of a finding, where the others' rate predicts many."""
    cases = {site: cells.get(2 * place + 1, 0) for site, cells in counts.items()}
    examples = {site: cases[site] + cells.get(2 * place, 0) for site, cells in counts.items()}
    recording = sum(examples[site] for site in cases if cases[site])
    rate = sum(cases.values()) / max(recording, 1)
    return [site for site in cases if not cases[site] and rate * examples[site] >= _EXPECTED_CASES]


def check_not_joined(origin: str, names: Sequence[str], known: Collection[str]) -> None:
    """Refuse names that seem to join several labels, as each would become a class of its own."""
    by_key = {class_key(name): name for name in names}
    joined = {key for key in by_key if re.search(r"\w\s*\|\s*\w", key)}
    for join in (*_JOINS, _SPACES, *_WEAK_JOINS):
        joined |= _joined(by_key.keys(), join)
    joined -= set(known)
    if joined:
        raise InputError(
            f"{origin} seems to join several labels, as in '{by_key[min(joined)]}'. If so, set "
            "data.label-separator to what stands between them. If that is one name, list all the "
            'classes in data.classes, or set data.task = "single-label".'
        )


def _separator_in(texts: Collection[str], data: Data) -> str:
    """Return a pattern for what joins findings in these labels, or nothing if they are classes."""
    given = data.label_separator
    if given:
        return _SPACES if given.isspace() else rf"\s*{re.escape(given.strip())}\s*"
    if data.task == "single-label":
        return ""
    keys = set(map(class_key, texts))
    unknown = keys - known_labels(data)
    if any(re.search(r"\w\W*\|\W*\w|^\[.*,.*\]$", key) for key in unknown):
        return _BAR
    for join in _JOINS:
        occurs = any(re.search(join, key) for key in unknown)
        if unknown & _joined(keys, join) or (occurs and Findings.is_asked_for(data)):
            return join
    return ""


def _joined(keys: Collection[str], join: str) -> set[str]:
    """Return the keys that are combinations of others, if `join` stands between their parts."""
    parts = {key: set(re.split(join, key)) for key in keys}
    # With more classes than words they are combinations, even if no word ever stands alone.
    all_combine = (
        join not in _WEAK_JOINS
        and len(keys) > len(set().union(*parts.values()))
        and len(set(map(len, parts.values()))) > 1
    )
    return {
        key
        for key, words in parts.items()
        if len(words) > 1 and (all_combine or words <= parts.keys())
    }


def _lists(labels: Labels) -> list[list[object]]:
    lists = [cell for cell in labels.cells if isinstance(cell, list)]
    if len(lists) < len(labels.cells):
        raise InputError(f"{labels.origin} has a list of labels for only some of its examples.")
    return lists


def _rows_of_marks(labels: Labels) -> Array | None:
    """Return the lists as one array, or None if they name their findings in place of marking."""
    lists = _lists(labels)
    if len(set(map(len, lists))) > 1 or len(lists[0]) < 2:
        return None
    rows: Array = np.array(lists)
    if rows.dtype.kind not in "biuf" or rows.ndim != 2:
        return None
    odd = rows[~np.isin(rows, (0, 1))]
    if not odd.size:
        return rows.astype(np.uint8)
    if rows.dtype.kind != "f" and all(len(set(row)) == len(row) for row in lists):
        return None
    raise InputError(
        f"{labels.origin} has {rows.shape[1]} labels an example, and one is {odd[0]:g}. Each must "
        "be 0 or 1."
    )


def _name_of(item: object, labels: Labels) -> str:
    if isinstance(item, str | bytes):
        return as_text(item)
    if not isinstance(item, int | float) or item not in range(len(labels.names) or MOST_FINDINGS):
        raise InputError(f"{labels.origin} holds the label {item!r}, which names no finding.")
    return labels.names[int(item)] if labels.names else str(int(item))


def _split_cells(labels: Labels, data: Data) -> list[list[str]]:
    """Return the findings that each example's cells name."""
    rows = (cell if isinstance(cell, tuple) else (cell,) for cell in labels.cells)
    texts = [[_name_of(cell, labels) for cell in row] for row in rows]
    first_rows: dict[str, int] = {}
    for row, cells in enumerate(texts):
        for cell in cells:
            first_rows.setdefault(cell, row)
    join = _separator_in(first_rows, data) or _BAR
    known = known_labels(data)
    findings = {}
    for cell, row in first_rows.items():
        findings[cell] = _findings_in(cell, join)
        is_gap = bool(cell) and is_missing(cell)  # an empty cell means no finding
        if labels.form is LabelForm.TABLE and (is_gap or findings[cell] == [cell]):
            findings[cell] = [
                name_in_cell(labels.where(row), "label", cell, class_key(cell) in known)
            ]
    return [[name for cell in cells for name in findings[cell]] for cells in texts]


def _findings_in(cell: str, join: str) -> list[str]:
    printed = _PRINTED_LIST.fullmatch(cell)
    if printed:
        return [name.strip(" '\"") for name in printed[1].split(",")]
    return [] if _NOTHING.fullmatch(class_key(cell)) else re.split(join, cell)


def _marks_of_sets(
    labels: Labels, sets: list[list[str]], notices: Notices
) -> tuple[list[str], Array]:
    spellings = {name for found in sets for name in found}
    spellings |= {name for name in labels.names if not re.search(r"[|;,]", name)}
    spellings = {name for name in spellings if not _NOTHING.fullmatch(class_key(name))}
    for name in sorted(spellings):
        if means_missing(name) or re.search(r"[\0-\x08\n-\x1f]", name):
            raise InputError(
                f"{labels.origin}: {name!r} is no finding. Mend or remove those examples."
            )
    names, places = index_names(labels, "finding", spellings, notices)
    _check_count(labels, len(names))
    marks = np.zeros((len(sets), len(names)), np.uint8)
    for row, found in enumerate(sets):
        marks[row, [places[name] for name in found if name in places]] = 1
    return names, marks


def _names_of_places(labels: Labels, count: int) -> list[str]:
    _check_count(labels, count)
    if labels.names and len(labels.names) != count:
        raise InputError(
            f"{labels.origin} has {count} labels an example, and names {len(labels.names)}."
        )
    return list(map(tidy_name, labels.names or map(str, range(count))))


def _check_count(labels: Labels, count: int) -> None:
    if count > MOST_FINDINGS:
        raise InputError(f"{labels.origin} has {count:,} findings. The limit is {MOST_FINDINGS:,}.")
