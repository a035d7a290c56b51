"""Each example has one class, which its label gives by name or by number."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.cells import as_text, name_in_cell
from fedmeadow.common.names.spelling import class_key, means_missing, tidy_name
from fedmeadow.common.names.words import NO, YES
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.classification.targets.findings import Findings, check_not_joined
from fedmeadow.common.tasks.classification.targets.lookalikes import other_numbering
from fedmeadow.common.tasks.classification.targets.measurements import measurement_doubt
from fedmeadow.common.tasks.classification.targets.named import (
    NamedTargets,
    check_class_count,
    check_sites_spelling,
    index_names,
    places_among,
)
from fedmeadow.common.tasks.labels import LabelForm, Labels, known_labels
from fedmeadow.common.text import some

_UNKNOWN = -1  # the class of a validation example, if no other split has it
_FEW_CLASSES = 20
# Unused numbers in a row: before a rare last label, and anywhere. A site may well skip some.
_STRAY_GAP = 50
_WIDEST_GAP = 1000


class Classes(NamedTargets):
    """The number of each example's class, as int64."""

    task = "single-label"
    described = "one each"
    stratum = "class"
    plural = "classes"

    @classmethod
    def read(cls, labels: Labels, data: Data, notices: Notices) -> Self:
        if Findings.is_asked_for(data) or Findings.is_shown_by(labels, data):
            raise InputError(
                f'{labels.origin} has several labels an example, and data.task = "single-label".'
            )
        doubt = measurement_doubt(labels)
        is_listed = bool(known_labels(data))
        are_meant = is_listed or data.task == cls.task
        try:
            cells = _single_cells(labels, data, keep_decimals=bool(doubt) and are_meant)
            deciding = cells[: labels.deciding]
            if labels.form is LabelForm.TABLE and not is_listed and not (doubt and are_meant):
                _check_column(labels, deciding)
            if deciding and all(isinstance(cell, str) for cell in deciding):
                names = _written_names(labels, set(map(str, deciding)), notices)
            else:
                names = _numbered_names(labels.origin, deciding, labels.names)
        except InputError:
            if doubt and not are_meant:  # the true cause
                raise InputError(doubt) from None
            raise
        check_class_count(labels.origin, len(names))
        return cls(names, _class_numbers(cells, names), doubt)

    def unknown(self) -> Array:
        return np.asarray(self.values == _UNKNOWN)

    def renumbered(self, places: Sequence[int], names: list[str]) -> Self:
        return replace(self, names=names, values=np.array(places, np.int64)[self.values])

    def settled(self, origin: str, data: Data, notices: Notices) -> Self:
        if data.task != self.task:
            check_not_joined(origin, self.names, known_labels(data))
        return super().settled(origin, data, notices)

    def check_sites(self, sites: Sequence[str]) -> None:
        held = defaultdict(list)
        for site, label in sorted(set(zip(sites, self.values.tolist(), strict=True))):
            held[f"The site '{site}'"].append(self.names[label])
        check_sites_spelling(held)

    @classmethod
    def unrecorded(
        cls,
        names: Sequence[str],
        held: Mapping[str, Sequence[str]],
        counts: Mapping[str, Mapping[int, int]],
    ) -> Iterator[str]:
        """A site that seems to lack a class, and to have one of its own, may count differently."""
        counted = {site: [names[place] for place in cells] for site, cells in counts.items()}
        return other_numbering(held or counted)

    @classmethod
    def counts_among(
        cls, counts: Mapping[int, int], held: Sequence[str], names: Sequence[str]
    ) -> dict[int, int]:
        places = places_among(held, names)
        return {places[label]: count for label, count in counts.items()}

    def counts(self) -> Array:
        return np.bincount(self.values, minlength=len(self.names))

    def sole_classes(self) -> list[str]:
        return self.as_text()

    def blind_strata(self) -> Array:
        return self.values

    def groupings(self) -> list[Array]:
        return [self.values]

    def as_text(self) -> list[str]:
        return [self.names[label] for label in self.values]


def _single_cells(labels: Labels, data: Data, keep_decimals: bool) -> list[object]:
    """Return each example's label as one text or number, as it was meant."""
    cells = list(map(_single, labels.cells))
    if not labels.are_typed:
        return cells
    known = known_labels(data)
    meant: dict[object, str] = {}
    for row, cell in enumerate(cells):
        if isinstance(cell, str) and cell not in meant:
            is_decimal = keep_decimals and re.fullmatch(r"\d+[.,]\d*[1-9]\d*", cell)
            is_meant = bool(is_decimal) or class_key(cell) in known
            meant[cell] = name_in_cell(labels.where(row), "label", cell, is_meant)
    return [meant.get(cell, cell) for cell in cells]


def _single(cell: object) -> object:
    """Return a label that may stand alone in a list, or be the one mark of a row."""
    if isinstance(cell, list):
        cell = cell[0] if len(cell) == 1 else int(np.argmax(cell))
    return as_text(cell) if isinstance(cell, bytes) else cell


def _check_column(labels: Labels, cells: list[object]) -> None:
    """Refuse a table's column that was not meant as the label, or writes one answer in two ways."""
    keys = {class_key(str(cell)) for cell in set(cells)}
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", key)) for key in keys)
    if len(keys) > _FEW_CLASSES and (2 * fractions > len(keys) or 2 * len(keys) > len(cells)):
        raise InputError(
            f"{labels.title} has {len(keys):,} different values in {len(cells):,} rows, so it is "
            "no column of classes. Name another with data.label-column, or list them in "
            'data.classes. If it is a measurement, set data.task = "regression".'
        )
    if keys <= {*YES, *NO, "0", "1"}:
        for answer in ({*YES, "1"}, {*NO, "0"}):
            if len(keys & answer) > 1:
                raise InputError(
                    f"{labels.title} writes one answer as {some(sorted(keys & answer))}. Write it "
                    "in one way, or join them with data.rename."
                )


def _written_names(labels: Labels, spellings: set[str], notices: Notices) -> list[str]:
    names = index_names(labels, "class", spellings, notices)[0]
    missing = list(filter(means_missing, names))
    if missing and labels.form is LabelForm.ARRAY:
        if "" in missing:
            raise InputError(f"{labels.origin} holds an empty label.")
        raise InputError(
            f"{labels.origin}: '{missing[0]}' is no label. Mend or remove those examples."
        )
    return names


def _numbered_names(origin: Path | str, cells: list[object], names: Sequence[str]) -> list[str]:
    """Return the `names`, checked against the labels. Without any, a number is its own name."""
    if not all(map(_is_whole, cells)):
        raise InputError(
            f"The labels in {origin} must be all whole numbers or all text. If they are "
            'measurements, set data.task = "regression".'
        )
    numbers = np.array(cells, np.int64)
    highest = int(numbers.max(initial=0))
    if numbers.min(initial=0) < 0:
        raise InputError(f"{origin} holds the label {numbers.min()}. Labels count from 0.")
    check_class_count(origin, highest + 1)
    if not names:
        _check_gaps(origin, numbers)
        return [str(number) for number in range(highest + 1)]
    if highest >= len(names):
        raise InputError(f"{origin} holds the label {highest} but names {len(names)} classes.")
    return list(names)


def _is_whole(cell: object) -> bool:
    return isinstance(cell, int | float) and abs(cell) < 2**62 and cell == int(cell)


def _check_gaps(origin: Path | str, numbers: Array) -> None:
    """Every number up to the highest becomes a class, so a code for "unknown" would make many."""
    held, counts = np.unique(numbers, return_counts=True)
    for place, gap in enumerate(np.diff(held, prepend=-1) - 1):
        is_stray = (
            gap >= _STRAY_GAP
            and 2 <= place > held[place - 1] / 2
            and len(held) - place <= 2
            and counts[place:].sum() <= len(numbers) / 4
        )
        if is_stray or gap >= _WIDEST_GAP:
            raise InputError(
                f"{origin} holds the label {held[place]}, and none of the {gap:,} numbers below "
                'it, each of which would become a class. If it means "unknown", remove its '
                "examples. Otherwise write the labels as text, or name them all in classes.txt."
            )


def _class_numbers(cells: list[object], names: list[str]) -> Array:
    exact = {name: place for place, name in enumerate(names)}
    places = {class_key(name): exact[name] for name in reversed(names)}
    numbers: dict[object, int] = {}
    for cell in set(cells):
        if isinstance(cell, int | float):
            numbers[cell] = int(cell) if cell in range(len(names)) else _UNKNOWN
        else:
            name = tidy_name(str(cell))
            numbers[cell] = exact.get(name, places.get(class_key(name), _UNKNOWN))
    return np.array([numbers[cell] for cell in cells], np.int64)
