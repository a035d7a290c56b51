"""A table's columns as numbers or as categories. Each distinct cell is read once."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined, as_mask, distinct
from fedmeadow.common.errors import CellError
from fedmeadow.common.modalities.rows.numbers import Numerals
from fedmeadow.common.names.column_roles import heading_key, looks_like_id
from fedmeadow.common.names.spelling import category_key, column_key, tidy_name
from fedmeadow.common.names.words import MISSING_FEATURE, MISSING_NUMBER, NO, YES
from fedmeadow.common.text import some

ENOUGH_ROWS = 20  # rows, to judge a column by how its values repeat
_LARGEST = 1e30  # float32 holds it, and float64 its square


class Cells:
    """One column. The masks are over its distinct `values`, and `codes` has each row's."""

    def __init__(self, heading: str, column: pa.StringArray, data: Data) -> None:
        self.heading = heading
        self.values, self.codes = distinct(column)
        self.data = data

    @cached_property
    def counts(self) -> Array:
        """How many rows hold each value."""
        return np.bincount(self.codes, minlength=len(self.values))

    @cached_property
    def numerals(self) -> Numerals:
        """The values, ready to be read as numbers."""
        return Numerals(pc.if_else(self.missing, "", self.values))

    @cached_property
    def missing(self) -> Array:
        """Which values mean that the cell is missing."""
        listed = [word.lower() + end for word in self.data.missing for end in ("", ".0", ",0")]
        return self.matches(MISSING_FEATURE) | self._among(listed)

    @cached_property
    def known(self) -> Array:
        """Which values are not missing, if it is a column of numbers."""
        return ~self.missing & ~self.matches(MISSING_NUMBER)

    @cached_property
    def yes(self) -> Array:
        """Which values are words for yes."""
        return self._among(YES) & ~self.missing

    @cached_property
    def yes_or_no(self) -> Array:
        """Which values are words for yes or for no."""
        return self._among(YES + NO) & ~self.missing

    @cached_property
    def is_yes_no(self) -> bool:
        """Whether every known value is such a word, or 0 or 1."""
        return bool((self.yes_or_no | self.matches(r"^[01]([.,]0+)?$"))[self.known].all())

    @cached_property
    def categories(self) -> tuple[list[str], Array]:
        """The categories' names, and each row's place among them, or -1 if it is missing."""
        names = list[str]()
        places = dict[str, int]()
        by_value = np.full(len(self.values), -1)
        spellings = list(map(tidy_name, self.values.to_pylist()))
        for value in np.flatnonzero(~self.missing):
            by_value[value] = places.setdefault(category_key(spellings[value]), len(names))
            if len(places) > len(names):
                names.append(spellings[value])
        return names, by_value[self.codes]

    def is_prose(self) -> bool:
        """Say whether the cells have several words, or as many signs, and are seldom the same."""
        known = self.values.filter(~self.missing)[:1000]
        if not len(known) or 4 * len(self.values) < min(self.counts[~self.missing].sum(), 400):
            return False
        words = pc.count_substring_regex(known, r"\pL\pM*[^\pL\pM]*\s").to_numpy() + 1
        signs = pc.count_substring_regex(known, r"\p{Han}|\p{Hiragana}|\p{Thai}").to_numpy()
        return bool((words + signs / 2).mean() >= 4)

    def is_identifier(self) -> bool:
        """Say whether a column has an identifier's heading, and as many values as one would."""
        heading = self.heading
        known = ~self.missing
        named = looks_like_id(heading, "index", "key", "uuid", "mrn", "patient", "subject")
        named = named and not heading_key(heading).endswith(("name", "code"))
        unnamed = re.fullmatch(
            r"\(column \d+\)|unnamed: \d+|__index_level_\d+__|#", heading.lower()
        )
        fewest = max(min(ENOUGH_ROWS, len(self.codes)), self.counts[known].sum() / 20)
        if not (named or unnamed) or known.sum() < fewest:
            return False
        return not self.matches(r"^-?\d*[.,]\d*[1-9]$").any()

    def matches(self, pattern: str) -> Array:
        """Return which values match a regular expression, in lower case."""
        return as_mask(pc.match_substring_regex(self._lower, pattern))

    def _among(self, words: list[str] | tuple[str, ...]) -> Array:
        return as_mask(pc.is_in(self._lower, pa.array(words, pa.string())))

    @cached_property
    def _lower(self) -> pa.StringArray:
        return pc.utf8_lower(self.values)


class Values:
    """The columns of a table that may be a model's inputs."""

    def __init__(self, table: Joined, headings: list[str], data: Data) -> None:
        self.table = table
        self.headings = headings
        self.data = data
        self.caveats: list[str] = []  # they grow as columns are read
        self._cells: dict[str, Cells] = {}
        self._numbers: dict[str, Array] = {}

    def cells(self, heading: str) -> Cells:
        """Return the cells of the column with this heading."""
        key = column_key(heading)
        if key not in self._cells:
            self._cells[key] = Cells(heading, self.table.column(heading), self.data)
        return self._cells[key]

    def numbers(self, heading: str) -> Array:
        """Return a column's number in each row, with NaN for a missing one."""
        key = column_key(heading)
        if key not in self._numbers:
            cells = self.cells(heading)
            values = cells.numerals.values(self._mark(cells))
            if cells.is_yes_no:
                values[cells.yes_or_no] = cells.yes[cells.yes_or_no]
            strays = cells.known & ~(np.abs(values) < _LARGEST)
            if strays.any():
                self._name_strays(cells, strays)
            self._numbers[key] = np.where(strays, np.nan, values)[cells.codes]
        return self._numbers[key]

    def _mark(self, cells: Cells) -> str:
        """Return the decimal mark for the cells that could have either."""
        numerals = cells.numerals
        if not numerals.ambiguous.any():
            return "."
        row = int(numerals.ambiguous[cells.codes].argmax())
        separator = self.table.place(row)[0].separator
        # A file that stores numbers as numbers has given them a point, whatever the key says.
        if self.data.decimal != "auto" and (separator or cells.matches(",").any()):
            return self.data.decimal
        marks = numerals.marks or (self._marks if separator else set())
        if len(marks) == 1:
            return min(marks)
        if not marks and numerals.usual_mark(separator):
            return numerals.usual_mark(separator)
        raise CellError(
            f"{self._cell(cells, row)}, and nothing shows whether that has decimals or thousands. "
            'Set data.decimal to "." or ",", whichever stands before the decimals.'
        )

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the table's columns of numbers show."""
        columns = map(self.cells, self.headings)
        numeric = (cells for cells in columns if cells.numerals.are_numbers[cells.known].all())
        return set[str]().union(*(cells.numerals.marks for cells in numeric))

    def _name_strays(self, cells: Cells, strays: Array) -> None:
        first, *others = np.flatnonzero(strays[cells.codes]).tolist()
        words = some(repr(word[:40]) for word in cells.values.filter(strays)[:6].to_pylist())
        fault = f"{self._cell(cells, first)}, which is no number."
        if others:
            fault += f" {len(others) + 1:,} of its cells are none: {words}."
        if self.data.strict:
            raise CellError(
                f"{fault} Mend it, or list it in data.missing if it means that the value is not "
                f"known. Or list '{cells.heading}' in data.category-columns or data.drop-columns."
            )
        self.caveats.append(f"{fault} That is read as missing.")

    def _cell(self, cells: Cells, row: int) -> str:
        value = cells.values[int(cells.codes[row])].as_py()
        return f"{self.table.where(row)}: the column '{cells.heading}' holds {value[:40]!r}"
