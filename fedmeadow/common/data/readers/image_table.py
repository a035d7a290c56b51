"""A table with a row an image, and which of its columns holds what."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.csv_frame import OpenQuoteError, RowError
from fedmeadow.common.data.files.frame import Frame, tidy_cell
from fedmeadow.common.data.files.headings import NoHeadingsError, Wanted
from fedmeadow.common.data.files.read_frame import read_cells
from fedmeadow.common.data.folders import split_of
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import USUAL_HEADINGS, looks_like_id
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.labels import is_digit_mark, read_marks
from fedmeadow.common.text import some

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
_SAMPLE = 200  # rows that show whether a column names images


@dataclass(frozen=True, eq=False)
class ImageTable:
    """A table whose rows may name the images of an index."""

    frame: Frame
    index: ImageIndex
    reading: Reading

    @property
    def file(self) -> Path:
        """The file that holds the table."""
        return self.frame.file

    @property
    def headings(self) -> list[str]:
        """The headings as they stand, so some may be empty."""
        return self.frame.headings

    @cached_property
    def columns(self) -> list[list[str]]:
        """The cells of each column."""
        return [list(map(tidy_cell, cells.to_pylist())) for cells in self.frame.columns]

    def place(self, meaning: str) -> int | None:
        """Return the place of the column of paths, labels, sites, splits or groups, if any."""
        if meaning == "label" and self.reading.finding_columns:
            return None
        return self.reading.find(self.file, self.headings, meaning)

    def places(self, *meanings: str) -> dict[str, int]:
        """Return the place of each of these columns that the table has."""
        places = {meaning: self.place(meaning) for meaning in meanings}
        return {meaning: place for meaning, place in places.items() if place is not None}

    def others(self, *meanings: str) -> list[int]:
        """Return the places of the headed columns that hold neither paths nor any of these."""
        known = {self.path, *self.places(*meanings).values()}
        return [n for n, heading in enumerate(self.headings) if heading and n not in known]

    @cached_property
    def split(self) -> str:
        """The split that the table's name gives, or else its folder's, or nothing."""
        return split_of(self.index.root, self.file)

    @cached_property
    def path(self) -> int | None:
        """The column of paths by its heading, or else the one column whose cells name images."""
        place = self.place("path")
        if place is not None or self.reading.column("path"):
            return place
        found = [n for n, heading in enumerate(self.headings) if heading and self._holds_ids(n)]
        if len(found) > 1:
            raise InputError(
                f"In {self.file}, the columns {some(self.headings[n] for n in found)} all name "
                "images. Choose one with data.path-column."
            )
        return found[0] if found else None

    @cached_property
    def files(self) -> list[Path | None]:
        """Each row's image, or None where there is no such file."""
        if self.path is None:
            return []
        found = (self.index.candidates(self.file.parent, cell) for cell in self.columns[self.path])
        return [self.index.in_split(files, self.split)[0] if files else None for files in found]

    @cached_property
    def flags(self) -> list[int]:
        """A column for each class or finding: those named, or all others if they hold 0 and 1."""
        if self.reading.finding_columns:
            named = self.reading.find_findings(self.file, self.headings)
            return list(map(self.headings.index, named))
        if self.reading.column("label") or self.place("label") is not None:
            return []
        rest = self.others("site", "split", "group")
        binary = all(is_digit_mark(value) for n in rest for value in set(self.columns[n]))
        return rest if binary and len(rest) > 1 else []

    @property
    def has_labels(self) -> bool:
        """Whether it has a column of labels, or one for each class or finding."""
        return self.place("label") is not None or bool(self.flags)

    @cached_property
    def marks(self) -> tuple[Array, Notices]:
        """A row of 0 and 1 for each row's `flags`, and notes on how they were read."""
        columns = {self.headings[place]: self.columns[place] for place in self.flags}
        notices = Notices()
        return read_marks(columns, self.reading.data.uncertain, self.frame.where, notices), notices

    @cached_property
    def is_one_hot(self) -> bool:
        """Whether its `flags` stand for classes, of which each row marks exactly one."""
        if self.reading.joins_cells or not self.flags:
            return False
        return bool((self.marks[0].sum(1) == 1).all())

    def flagged(self) -> list[str]:
        """Return the class whose column each row marks, in a table that `is_one_hot`."""
        return [self.headings[self.flags[place]] for place in self.marks[0].argmax(1)]

    def how_to_label(self) -> str:
        """Return advice on the keys that would take the labels from this table."""
        others = (self.headings[place] for place in self.others())
        return (
            f"The images are listed in {self.file}, by '{self.headings[self.path or 0]}'. "
            f"To take their labels from it, set data.label-column to one of: {some(others, 20)}; "
            "or to a list of columns, if each holds one finding. "
            "If a column names patients or lesions, set data.group-column to it."
        )

    def _holds_ids(self, place: int) -> bool:
        cells = self.columns[place][:_SAMPLE]
        if 3 * len(set(cells)) <= len(cells) or place == self.place("label"):
            return False
        # Ages and counts are numbers too, and files are often called 1.png, 2.png and so on.
        if all(map(str.isdecimal, cells)) and not looks_like_id(self.headings[place], "image"):
            return False
        found = sum(bool(self.index.candidates(self.file.parent, cell)) for cell in cells)
        return 2 * found >= len(cells)


def open_table(file: Path, index: ImageIndex, reading: Reading) -> ImageTable | None:
    """Return the file as a table of images, or None if it has no row of headings."""

    def headings_for(meaning: str) -> tuple[str, ...]:
        named = reading.column(meaning)
        if named == NONE:
            return ()
        return (named,) if named else USUAL_HEADINGS[meaning]

    labels = tuple(reading.finding_columns) or headings_for("label")
    wanted = Wanted(labels, beside=headings_for("path"), may_lack=False).saved(reading.data)

    def is_first_image(headings: Sequence[str]) -> bool:
        names = (cell for cell in headings if "." in cell)
        names_image = any(index.candidates(file.parent, name) for name in names)
        return names_image and not wanted.is_in(headings)

    try:
        frame = read_cells(file, wanted)
    except NoHeadingsError:
        return None
    except RowError as error:
        if is_first_image(error.headings):
            return None
        raise
    if is_first_image(frame.headings):
        return None
    table = ImageTable(frame, index, reading)
    if frame.separator:
        _check_no_row_in_a_cell(table)
    return table


def _check_no_row_in_a_cell(table: ImageTable) -> None:
    """Refuse a cell of several lines if one of them is a whole row, which a text's may be."""
    enough = max(len(table.headings) - 1, 2)
    for line, *cells in zip(table.frame.lines, *table.columns, strict=True):
        later_lines = (text for cell in cells if "\n" in cell for text in cell.split("\n")[1:])
        if any(text.count(table.frame.separator) >= enough for text in later_lines):
            raise OpenQuoteError.at(table.file, line)
