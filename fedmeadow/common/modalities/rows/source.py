"""A labelled source of rows: its files, splits, labels and columns."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined, distinct
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.index import Index
from fedmeadow.common.data.listing import Listing, SpareColumn
from fedmeadow.common.data.pipeline import make_index
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.rows.cells import Values
from fedmeadow.common.modalities.rows.roles import label_headings, roles_in
from fedmeadow.common.modalities.rows.splits import check_no_totals, read_splits
from fedmeadow.common.modalities.rows.stored import Contents, StoredRows
from fedmeadow.common.modalities.sources import InputSource
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.names.cells import split_in_cell
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notice, Notices
from fedmeadow.common.tasks.labels import Form, read_marks
from fedmeadow.common.text import some


class RowSource(InputSource):
    """A source of rows. They are quick to read, so no cache holds them."""

    contents_type: ClassVar[type[Contents]]

    def __init__(self, name: str, reading: Reading) -> None:
        self.title = str(Path(name).with_suffix(""))
        self._name = name
        self._reading = reading
        frames, self._notes = read_splits(name, label_headings(reading), reading, labelled=True)
        self._split_of_file = [split for split, _ in frames]
        table = Joined(name, [frame for _, frame in frames])
        self._table = table
        self._notes += [note for frame in table.frames for note in frame.notices.texts()]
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
        for note in notes + [note for frame in table.frames for note in frame.notices.texts()]:
            notices.note(note)
        cls.contents_type.note_unfamiliar(name, values, inputs, spec, notices)
        return table, inputs

    @cached_property
    def as_found(self) -> Index:
        return make_index(self._listing(), self._reading)

    @cached_property
    def index(self) -> Index:
        return self.as_found.settled(self._reading)

    def stored(self, spec: object, validation: bool = False) -> StoredRows:
        index = self.as_found
        return StoredRows(self._contents, np.array(index.inputs[index.part(validation)], int))

    def namer(self, validation: bool = False) -> Callable[[], list[str]]:
        return lambda: list(map(self._table.where, self.stored(None, validation).rows))

    @cached_property
    def _contents(self) -> Contents:
        index = self.as_found
        training = slice(index.train_count)
        rows = np.array(index.inputs[training], int)
        return self.contents_type(self._values, self._roles, rows, index.targets[training])

    def _listing(self) -> Listing:
        table = self._table
        headings = self._roles.labels
        listing = Listing(
            self._name,
            Form.TABLE,
            stores_numbers=not any(frame.separator for frame in table.frames),
            basis=self._basis(),
            ranked_groups=all(frame.ranked_groups for frame in table.frames),
            spare_columns=self._spare_columns,
            notices=Notices(map(Notice, self._notes)),
        )
        columns = {heading: table.column(heading).to_pylist() for heading in headings}
        if len(headings) > 1:
            listing.label_names = headings
            uncertain = self._reading.data.uncertain
            labels = read_marks(columns, uncertain, table.where, listing.notices).tolist()
        else:
            listing.label_heading = headings[0]
            labels = columns[headings[0]]
        named = self._roles.named
        sites = table.column(named["site"]).to_pylist() if "site" in named else []
        groups = table.column(named["group"]).to_pylist() if "group" in named else []
        listing.add(self._name, labels, self._splits(), tuple, sites, groups, table.where)
        # A test file without rows says that nothing is to be held out.
        for split, frame in zip(self._split_of_file, table.frames, strict=True):
            if split == "test" and not len(frame):
                listing.empty_splits.add(split)
        return listing

    def _splits(self) -> list[str]:
        """Return each row's split, from its column or else from the name of its file."""
        table = self._table
        by_file: list[str] = np.repeat(self._split_of_file, np.diff(table.starts)).tolist()
        if "split" not in self._roles.named:
            return by_file
        cells, codes = distinct(table.column(self._roles.named["split"]))
        places = map(table.where, np.unique(codes, return_index=True)[1])
        splits = list(map(split_in_cell, places, cells.to_pylist()))
        by_column = [splits[code] for code in codes.tolist()]
        if len(set(by_file)) > 1 and by_file != by_column and not self._reading.column("split"):
            raise InputError(
                f"{self._name} has its splits in a column, and others in the names of its "
                "files. To go by the column, name it with data.split-column."
            )
        return by_column

    def _basis(self) -> str:
        features = self.named_features(self._values.headings)
        named = {"label": "', '".join(self._roles.labels)} | features | self._roles.named
        return some((f"{meaning}s from '{heading}'" for meaning, heading in named.items()), 9)

    def _spare_columns(self) -> Iterator[SpareColumn]:
        """Yield the columns that have as many values as patients' numbers would."""
        taken = (*self._roles.labels, *self._roles.named.values())
        categories = set(map(column_key, self._reading.data.category_columns))
        for heading in self._table.headings:
            if heading not in taken and column_key(heading) not in categories:
                cells = self._table.column(heading, everywhere=False)
                if max(10, len(cells) / 20) <= len(distinct(cells)[0]) < len(cells):
                    yield SpareColumn(self._name, heading, cells.to_pylist())
