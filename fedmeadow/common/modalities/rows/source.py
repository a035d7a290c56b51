"""A labelled source of rows: its files, splits, labels and columns."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined, distinct
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.labels.groups import judge_column
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.data.rows.cells import Values
from fedmeadow.common.data.rows.labels import check_no_totals, named_cells, read_labels
from fedmeadow.common.data.rows.roles import label_headings, roles_in
from fedmeadow.common.data.rows.splits import read_splits
from fedmeadow.common.data.source import Source, Split
from fedmeadow.common.data.survey import Survey, settled, take_survey
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.rows.stored import Contents, StoredRows
from fedmeadow.common.modalities.sources import InputSource
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.names.column_roles import usual_split
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_SPLITS = ("train", "test", "val")


class RowSource(InputSource):
    """A source of rows. They are quick to read, so no cache holds them."""

    contents_type: ClassVar[type[Contents]]

    def __init__(self, name: str, reading: Reading) -> None:
        self.title = str(Path(name).with_suffix(""))
        self._name = name
        self._reading = reading
        frames, self._notes = read_splits(name, label_headings(reading), reading, labelled=True)
        self._by_file = [split for split, _ in frames]
        self._table = table = Joined(name, [frame for _, frame in frames])
        self._notes += [note for frame in table.frames for note in frame.notes]
        self._roles = roles_in(table, reading)
        if not self._roles.labels:
            raise InputError(
                f"{name} has no column 'label'. Name one with data.label-column. It has: "
                f"{some(table.headings, 30)}."
            )
        if not len(table):
            raise InputError(f"{name} has headings, and no rows.")
        check_no_totals(table)
        features = self.choose_features(table, self._roles.features, reading, self._notes)
        self._values = Values(table, features, reading.data)

    @classmethod
    def choose_features(
        cls, table: Joined, offered: list[str], reading: Reading, notes: list[str]
    ) -> list[str]:
        """Return the columns that a model may read, of those `offered` for lack of a role."""
        return offered

    @classmethod
    def named_features(cls, features: list[str]) -> dict[str, str]:
        """Return the features that the account of a source names, by their meaning."""
        return {}

    @classmethod
    @abstractmethod
    def wanted(cls, spec: Any, reading: Reading) -> Wanted:
        """Return the headings to look for in a file that a model of this spec is to read."""

    @classmethod
    @abstractmethod
    def read_by(cls, spec: Any, table: Joined, reading: Reading) -> list[str]:
        """Return the columns of such a file that the model reads."""

    @classmethod
    def read_unlabelled(
        cls, name: str, spec: InputSpec, data: Data, notices: Notices
    ) -> tuple[Joined, Array]:
        """Return the rows of a file, or of a folder's files for training, and their inputs."""
        reading = Reading(Data(text_column=data.text_column))
        frames, notes = read_splits(name, cls.wanted(spec, reading), reading, labelled=False)
        table = Joined(name, [frame for _, frame in frames])
        if not len(table):
            raise InputError(f"{name} has no rows.")
        check_no_totals(table)
        values = Values(table, cls.read_by(spec, table, reading), spec.reading(data))
        inputs = cls.contents_type.encode(values, spec)
        for note in notes + [note for frame in table.frames for note in frame.notes]:
            notices.note(note)
        cls.contents_type.note_unfamiliar(name, values, inputs, spec, notices)
        return table, inputs

    @cached_property
    def as_found(self) -> Survey:
        return take_survey(self._name, self._source, labelled=True)

    @cached_property
    def survey(self) -> Survey:
        return settled(self._name, self.as_found, self._reading)

    def stored(self, spec: object, validation: bool = False) -> StoredRows:
        train, test, held = self._splits
        rows = held[self.as_found.validation.rows] if validation else np.concatenate([train, test])
        return StoredRows(self._contents, rows)

    def namer(self, validation: bool = False) -> Callable[[], list[str]]:
        return lambda: list(map(self._table.where, self.stored(None, validation).rows))

    @cached_property
    def _contents(self) -> Contents:
        labels = self._source.train.labels
        return self.contents_type(self._values, self._roles, self._splits[0], labels)

    @cached_property
    def _splits(self) -> list[Array]:
        """The rows for training, test and validation."""
        table = self._table
        rows = np.arange(len(self._table))
        owners = np.repeat(np.array(self._by_file, object), np.diff(table.starts))
        heading = self._roles.named.get("split")
        if heading:
            cells = named_cells(table, heading, "split", rows, self._reading)
            usual = {cell: usual_split(cell) for cell in set(cells)}
            named = owners
            owners = np.array([usual[cell] for cell in cells], object)
            if (
                len(set(named)) > 1
                and (named != owners).any()
                and not self._reading.column("split")
            ):
                raise InputError(
                    f"{self._name} has its splits in a column, and others in the names of its "
                    "files. To go by the column, name it with data.split-column."
                )
        train, test, held = (rows[owners == split] for split in _SPLITS)
        if len(test) and self._is_unlabelled(test, train):
            self._notes.append(f"Left out of {self._name}, as they have no labels: its test rows.")
            test = test[:0]
        return [train, test, held] if len(test) or self._has_empty_test else [train, held, test]

    @property
    def _has_empty_test(self) -> bool:
        """A test file without rows says that nothing is to be held out."""
        files = zip(self._by_file, self._table.frames, strict=True)
        return any(split == "test" and not len(frame) for split, frame in files)

    def _is_unlabelled(self, test: Array, train: Array) -> bool:
        """As in a competition, which keeps those labels to itself."""
        labels = self._table.column(self._roles.labels[0])
        tested, trained = (set(distinct(labels.take(own))[0].to_pylist()) for own in (test, train))
        return bool(trained) and not self._reading.several and tested <= {"", "-1", "?"} - trained

    @cached_property
    def _source(self) -> Source:
        table = self._table
        splits = self._splits
        named = self._roles.named
        targets = read_labels(table, self._roles.labels, splits, self._reading)

        def split(rows: Array, labels: Array) -> Split:
            def cells(meaning: str) -> list[str]:
                if meaning not in named:
                    return []
                return list(named_cells(table, named[meaning], meaning, rows, self._reading))

            return Split(labels, lambda: iter(()), cells("site"), cells("group"))

        train, test, held = map(split, splits, targets.labels)
        doubts = self._doubts()  # first, since it may add notes
        return Source(
            targets.classes,
            train,
            test if len(splits[1]) or self._has_empty_test else None,
            (*self._notes, *targets.notes),
            ranked_groups=all(frame.ranked_groups for frame in table.frames),
            validation=held if len(splits[2]) else None,
            basis=self._basis(),
            doubts=tuple(doubts),
        )

    def _basis(self) -> str:
        features = self.named_features(self._values.headings)
        named = {"label": "', '".join(self._roles.labels)} | features | self._roles.named
        return some((f"{meaning}s from '{heading}'" for meaning, heading in named.items()), 9)

    def _doubts(self) -> list[str]:
        """On columns that look like a patient's number."""
        if "group" in self._roles.named or self._reading.column("group") == NONE:
            return []
        splits = np.full(len(self._table), "test", object)
        doubts = []
        splits[self._splits[0]] = "train"
        for heading in self._table.headings:
            if heading in (*self._roles.labels, *self._roles.named.values()):
                continue
            cells = self._table.column(heading, everywhere=False)
            kinds = len(distinct(cells)[0])
            if max(10, len(cells) / 20) <= kinds < len(cells) and not self._is_listed(heading):
                doubts += judge_column(
                    self._name, heading, cells.to_pylist(), splits.tolist(), self._notes
                )
        return doubts

    def _is_listed(self, heading: str) -> bool:
        return column_key(heading) in map(column_key, self._reading.data.category_columns)
