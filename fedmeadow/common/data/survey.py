"""What a source holds, found without decoding it."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np
from pydantic import BaseModel

from fedmeadow.common.data.images import decoding as images
from fedmeadow.common.data.labels.groups import number_groups
from fedmeadow.common.data.labels.packed import packed, unpacked
from fedmeadow.common.data.labels.several import check_single_labels
from fedmeadow.common.data.labels.validation import Validation, survey_validation
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.source import (
    Source,
    Split,
    check_class_count,
    check_names,
    index_classes,
)
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.renaming import new_names
from fedmeadow.common.text import printable


class Survey(BaseModel, frozen=True):
    classes: list[str]
    labels: list[int]  # packed; training examples first, then the test split if there is one
    several: bool = False  # whether the classes are findings, of which an example has any number
    train_count: int
    has_test: bool
    native_size: int
    channels: int
    sites: list[str]  # by example, like `groups`, or empty
    groups: list[int]
    inner_names: list[str]
    notes: list[str]
    validation: Validation = Validation()  # not among the examples above
    white: int = 0  # of the fewest bits that hold its 16-bit files' values, if it has any
    # As in `Source`:
    basis: str = ""
    doubts: list[str] = []
    class_doubts: list[str] = []

    def renamed(self, rename: Mapping[str, str]) -> Self:
        names = new_names(self.classes, rename)
        if names == self.classes:
            return self
        classes, index = index_classes(names)
        new = [index[name] for name in names]
        held = self.validation

        def moved(labels: list[int]) -> list[int]:
            return packed(unpacked(labels, self.several, new, len(classes)))

        return self.model_copy(
            update={
                "classes": classes,
                "labels": moved(self.labels),
                "validation": held.model_copy(update={"labels": moved(held.labels)}),
            }
        )


def splits_of(source: Source, labelled: bool) -> list[Split]:
    return [source.train, source.test] if source.test and labelled else [source.train]


def take_survey(name: str, source: Source, labelled: bool) -> Survey:
    check_class_count(name, len(source.classes))
    check_names(name, source.classes)
    splits = splits_of(source, labelled)
    train_count = len(source.train.labels)
    if not any(len(split.labels) for split in splits):  # `evaluate` needs only tests
        raise InputError(f"{name} holds no training examples.")
    forms = Counter(images.inspect(raw) for split in splits for raw in split.images())
    sites, named = (_column(name, splits, meaning) for meaning in ("sites", "groups"))
    if source.ranked_groups and all(group.isdecimal() for group in named):
        groups = np.unique(list(map(int, named)), return_inverse=True)[1].tolist()
        notes = list[str]()
    else:
        groups, notes = number_groups(name, named, sites, train_count)
    validation, left_out = survey_validation(name, source)
    return Survey(
        classes=source.classes,
        labels=packed(np.concatenate([split.labels for split in splits])),
        several=source.train.labels.ndim > 1,
        train_count=train_count,
        has_test=source.test is not None,
        native_size=int(np.median([form.size for form in forms.elements()] or [1])),
        channels=3 if any(form.coloured for form in forms) else 1,
        sites=sites,
        groups=groups,
        inner_names=list(map(printable, source.inner_names)),
        notes=_printable(*source.notes, *notes, *left_out),
        validation=validation,
        white=max((form.white for form in forms), default=0),
        basis=printable(source.basis),
        doubts=_printable(*source.doubts),
        class_doubts=_printable(*source.class_doubts),
    )


def settled(name: str, found: Survey, reading: Reading) -> Survey:
    """With its classes renamed. A doubt refuses a strict reading, and is a note otherwise."""
    data = reading.data
    doubts = ([] if data.classes else found.class_doubts) + found.doubts
    if doubts and data.strict:
        raise InputError(doubts[0])
    if reading.several and not found.several:
        raise InputError(f"{name} can hold only one label an example. See data.task.")
    if data.task != "single-label" and not data.label_separator:
        check_single_labels(name, found.classes, reading.known_labels)
    return found.renamed(data.rename).model_copy(update={"notes": doubts + found.notes})


def _printable(*sentences: str) -> list[str]:
    return [printable(sentence, 2000) for sentence in sentences]


def _column(name: str, splits: list[Split], meaning: str) -> list[str]:
    cells = [cell for split in splits for cell in getattr(split, meaning)]
    if cells and len(cells) != sum(len(split.labels) for split in splits):
        raise InputError(f"{name} gives {meaning} for only some of its examples.")
    return cells
