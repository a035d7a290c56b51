"""The tables that come with a folder of images."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fedmeadow.common.data.files.table_text import table_text
from fedmeadow.common.data.folders import is_stray, split_by_folder, split_of
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.readers.image_table import SUFFIXES, ImageTable, open_table
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_MOST_TABLES = 50  # more are one to an image or a class


def tables_in(root: Path, files: Sequence[Path], suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """Return the tables at the top and one folder down, but no competition's example answer."""
    tables = [
        file
        for file in files
        if file.suffix.lower() in suffixes
        and root in (file.parent, file.parent.parent)
        and not is_stray(file)
    ]
    if len(tables) > _MOST_TABLES:
        tables = [f for f in tables if f.parent == root and f.suffix.lower() != ".txt"]
    return tables[:_MOST_TABLES]


class FolderTables:
    """A folder's tables, sorted by what they say of its images.

    Attributes:
        listed: The tables that name the images.
        labelled: Those of them that have labels.
        faults: Why others could not be read. That matters only if they might have the labels.
    """

    def __init__(self, files: list[Path], index: ImageIndex, reading: Reading) -> None:
        self._files = files
        self._root = index.root
        self._reading = reading
        self._opened: list[ImageTable] = []
        self.listed: list[ImageTable] = []
        self.faults: list[str] = []
        for file in files:
            try:
                table = open_table(file, index, reading)
                if table:
                    self._opened.append(table)
                    if table.path is not None and (table.has_labels or any(table.files)):
                        self.listed.append(table)
            except InputError as error:
                if file.suffix.lower() != ".txt":  # which may well be a read-me
                    self.faults.append(str(error))
        self.labelled = [table for table in self.listed if table.has_labels]

    @cached_property
    def manifest(self) -> ImageTable | None:
        """The one CSV file at the top, if its headings say that it is a manifest."""
        top = [file for file in self._files if file.parent == self._root]
        top = [file for file in top if file.suffix.lower() in (".csv", ".tsv")]
        for table in self.labelled:
            if [table.file] == top and None not in (table.place("path"), table.place("label")):
                return table
        return None

    def raise_faults(self) -> None:
        """Refuse the folder if one of its tables could not be read."""
        if self.faults:
            raise InputError(self.faults[0])

    def choose(self) -> list[ImageTable]:
        """Return the tables of labels: one, one a split, or one a folder."""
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
    tables: list[Path], index: ImageIndex, encoding: str, images: list[Path], classes: set[str]
) -> tuple[Path, dict[Path, str]] | None:
    """Return a list that gives every one of `images` one of `classes`, and those labels.

    The list needs no headings, and spaces may separate its cells.
    """
    wanted = set(images)
    known = {class_key(name): name for name in classes}
    split = split_by_folder(index.root, images[0])
    for table in tables:
        if split_of(index.root, table) not in ("", split):
            continue
        rows = _cells_by_image(table, encoding, index, wanted)
        if len(rows) < len(wanted):
            continue
        columns = [list(map(class_key, column)) for column in zip(*rows.values(), strict=False)]
        fitting = [keys for keys in columns if len(set(keys)) > 1 and set(keys) <= known.keys()]
        if len(fitting) > 1:
            fitting = [keys for keys in fitting if set(keys) == known.keys()]
        if len(fitting) == 1:
            return table, {file: known[key] for file, key in zip(rows, fitting[0], strict=True)}
    return None


def _cells_by_image(
    table: Path, encoding: str, index: ImageIndex, images: set[Path]
) -> dict[Path, list[str]]:
    """Return the other cells of each line that names one of the images."""
    try:
        text = table_text(table, encoding, Notices())
    except InputError:
        return {}
    rows = {}
    for line in text.split("\n"):
        separator = r"[\t,;]" if re.search(r"[\t,;]", line) else " +"
        cells = [cell.strip(' "') for cell in re.split(separator, line)]
        for place, cell in enumerate(cells):
            if cell.isdecimal():  # a bare number may as well be the label
                continue
            named = images.intersection(index.candidates(table.parent, cell))
            if named:
                rows[min(named)] = cells[:place] + cells[place + 1 :]
                break
    return rows
