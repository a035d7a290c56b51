"""The tables that come with a folder of images."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fedmeadow.common.data.files.csv_rows import LARGEST_TABLE
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.readers.image_table import SUFFIXES, ImageTable, open_table
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import split_in
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.text import some
from fedmeadow.common.text_file import read_text_file

_MOST_TABLES = 50  # more are one to an image or a class


def tables_in(root: Path, files: Sequence[Path]) -> list[Path]:
    """Those at the top and one folder down, except a competition's example of an answer."""
    tables = [
        file
        for file in files
        if file.suffix.lower() in SUFFIXES
        and root in (file.parent, file.parent.parent)
        and "submission" not in file.stem.lower()
    ]
    if len(tables) > _MOST_TABLES:
        tables = [f for f in tables if f.parent == root and f.suffix.lower() != ".txt"]
    return tables[:_MOST_TABLES]


class FolderTables:
    def __init__(self, files: list[Path], index: ImageIndex, reading: Reading) -> None:
        self._files = files
        self._root = index.root
        self._reading = reading
        self._opened: list[ImageTable] = []
        self.listed: list[ImageTable] = []  # those that name the images
        self.faults: list[str] = []
        for file in files:
            try:
                table = open_table(file, index, reading)
                if table:
                    self._opened.append(table)
                    if table.path is not None and (table.has_labels or any(table.files)):
                        self.listed.append(table)
            except InputError as error:
                self.faults += [str(error)] * (file.suffix.lower() != ".txt")
        self.labelled = [table for table in self.listed if table.has_labels]

    @cached_property
    def manifest(self) -> ImageTable | None:
        """The one CSV file at the top, if its headings say that it is a manifest."""
        top = [
            f for f in self._files if f.parent == self._root and f.suffix.lower() in SUFFIXES[:2]
        ]
        for table in (table for table in self.labelled if [table.file] == top):
            return table if None not in (table.place("path"), table.place("label")) else None
        return None

    def raise_faults(self) -> None:
        for fault in self.faults:
            raise InputError(fault)

    def choose(self) -> list[ImageTable]:
        """The tables of labels: one, one a split, or one a folder."""
        if self.manifest and not self.manifest.split:
            return [self.manifest]
        self.raise_faults()
        tables = self.labelled
        if not tables:
            for table in self.listed or self._opened:
                self._reading.check_has_named(table.file, table.headings)
            raise InputError(
                f"data.label-column = {self._reading.data.label_column!r}, but no table in "
                f"{self._root} names its images. Name the table as data.source, and its column of "
                "file names with data.path-column."
            )
        if any(table.split == "train" for table in tables):
            tables = [table for table in tables if table.split]
        if len({(table.split, table.file.parent) for table in tables}) < len(tables):
            raise InputError(
                f"{self._root} has several tables of labels: "
                f"{some(table.file.name for table in tables)}. Set data.source to one of them."
            )
        return tables


def labels_from_lists(
    tables: list[Path], index: ImageIndex, images: list[Path], classes: set[str]
) -> tuple[Path, dict[Path, str]] | None:
    """A table, with or without headings, that gives every one of `images` one of `classes`."""
    wanted = set(images)
    known = {class_key(name): name for name in classes}
    split = index.split_of(images[0])
    for table in (t for t in tables if (split_in(t.stem) or index.split_of(t)) in ("", split)):
        rows = {}
        for cells in _loose_rows(table):
            # Not bare numbers, which may as well be the labels.
            for place, cell in enumerate(cells):
                found = [] if cell.isdecimal() else index.candidates(table.parent, cell)
                own = wanted.intersection(found)
                if own:
                    rows[min(own)] = cells[:place] + cells[place + 1 :]
                    break
        if len(rows) < len(wanted):
            continue
        columns = [[*map(class_key, column)] for column in zip(*rows.values(), strict=False)]
        fitting = [own for own in columns if len(set(own)) > 1 and set(own) <= known.keys()]
        if len(fitting) > 1 and (widest := max(len(set(own)) for own in fitting)):
            fitting = [own for own in fitting if len(set(own)) == widest == len(known)]
        if len(fitting) == 1:
            return table, {file: known[key] for file, key in zip(rows, fitting[0], strict=True)}
    return None


def _loose_rows(table: Path) -> list[list[str]]:
    with suppress(InputError):
        lines = read_text_file(table, LARGEST_TABLE).text.split("\n")
        rows = (re.split(r"[\t,;]" if re.search(r"[\t,;]", line) else " +", line) for line in lines)
        return [[cell.strip(' "') for cell in row] for row in rows]
    return []
