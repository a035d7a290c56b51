"""One column's cells, and what they look like. Each distinct cell is read once."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import distinct
from fedmeadow.common.modalities.rows.cells.numbers import Numerals, Texts
from fedmeadow.common.modalities.rows.cells.spellings import (
    NO_WORDS,
    YES_WORDS,
    answer_key,
    may_differ,
    spelling_key,
)
from fedmeadow.common.modalities.rows.cells.units import factor_between, is_money
from fedmeadow.common.names.column_roles import heading_key, looks_like_id
from fedmeadow.common.names.spelling import tidy_name
from fedmeadow.common.names.words import MISSING_FEATURE, MISSING_NUMBER

ENOUGH_ROWS = 20  # rows, to judge a column by how its values repeat
_BATCH = 20_000  # distinct cells that are searched at once
_COMMON = 5  # rows of one file with a spelling, which is then no slip
_GAP_AMONG_NUMBERS = rf"{MISSING_NUMBER}|^\.[a-z_]$"  # the last as Stata and SAS write it
_UNNAMED = re.compile(r"\(column \d+\)|unnamed: \d+|__index_level_\d+__|#")


class Cells:
    """One column. The masks are over its distinct `values`, and `codes` has each row's.

    `missing` are more cells that mean a gap, and `starts` the rows at which its later files begin.
    """

    def __init__(
        self,
        heading: str,
        column: pa.StringArray,
        data: Data,
        missing: Sequence[str] = (),
        starts: Sequence[int] = (),
    ) -> None:
        self.heading = heading
        self.values, self.codes = distinct(column)
        self._listed = (*data.missing, *missing)
        self._starts = starts
        self._texts = Texts(self.values)
        self._span = slice(None)

    @classmethod
    def samples(
        cls, headings: Iterable[str], columns: Iterable[pa.StringArray], rows: int, data: Data
    ) -> list[Self]:
        """Return the first rows of each column."""
        named = zip(headings, columns, strict=True)
        samples = [cls(heading, column[:rows], data) for heading, column in named]
        cls.match_together(samples)
        return samples

    @staticmethod
    def match_together(columns: Sequence["Cells"]) -> None:
        """Have short columns share each search, which is far quicker in a wide table."""
        batches = [list[Cells]()]
        count = 0
        for cells in columns:
            count += len(cells.values)
            if count > _BATCH:
                batches.append([])
                count = len(cells.values)
            batches[-1].append(cells)
        for batch in batches:
            if len(batch) > 1:
                texts = Texts(pa.concat_arrays([cells.values for cells in batch]))
                ends = accumulate((len(cells.values) for cells in batch), initial=0)
                for cells, span in zip(batch, pairwise(ends), strict=True):
                    cells._texts = texts
                    cells._span = slice(*span)

    @cached_property
    def counts(self) -> Array:
        """How many rows hold each value."""
        return self.counts_in(slice(None))

    def counts_in(self, rows: slice) -> Array:
        """Return how many of these rows hold each value."""
        return np.bincount(self.codes[rows], minlength=len(self.values))

    @cached_property
    def numerals(self) -> Numerals:
        """The values, ready to be read as numbers."""
        return Numerals(self._texts, self._span, ~self.missing)

    @cached_property
    def missing(self) -> Array:
        """Which values mean that the cell is missing."""
        return self.matches(MISSING_FEATURE) | self.listed_in(self._listed)

    @cached_property
    def known(self) -> Array:
        """Which values are not missing, if it is a column of numbers."""
        if (self.missing | self.numerals.are_numbers).all():
            return ~self.missing
        return ~self.missing & ~self.matches(_GAP_AMONG_NUMBERS)

    @cached_property
    def yes(self) -> Array:
        """Which values are words for yes."""
        return self._among(YES_WORDS) & ~self.missing

    @cached_property
    def yes_or_no(self) -> Array:
        """Which values are words for yes or for no."""
        return self._among(YES_WORDS + NO_WORDS) & ~self.missing

    @cached_property
    def is_yes_no(self) -> bool:
        """Whether every known value is such a word, or 0 or 1."""
        if not np.isin(self.numerals.values(".")[self.numerals.are_numbers], (0, 1)).all():
            return False
        return bool((self.yes_or_no | self.matches(r"^[01]([.,]0+)?$"))[self.known].all())

    @cached_property
    def unit(self) -> str:
        """The commonest unit, if all the others convert to it and most numbers have one."""
        rows = {unit: self.counts[named].sum() for unit, named in self.numerals.units.items()}
        if not rows:
            return ""
        unit = max(sorted(rows), key=rows.__getitem__)
        if any(np.isnan(factor_between(other, unit)) for other in rows):
            return ""
        is_usual = sum(rows.values()) >= self.counts[self.without_unit].sum()
        return unit if is_usual or is_money(unit) else ""

    @cached_property
    def without_unit(self) -> Array:
        """Which values are numbers that name no unit. Zero needs none."""
        return np.asarray(self.numerals.bare & (self.numerals.values(".") != 0))

    @cached_property
    def spellings(self) -> list[str]:
        """The values, with single spaces."""
        return list(map(tidy_name, self.values.to_pylist()))

    @cached_property
    def categories(self) -> tuple[list[str], Array]:
        """The categories' names, and each row's place among them, or -1 if it is missing."""
        names = []
        by_value = np.full(len(self.values), -1)
        for place, alike in enumerate(self._alike):
            names.append(self._commonest(alike))
            by_value[alike] = place
        return names, by_value[self.codes]

    @property
    def merged(self) -> list[list[str]]:
        """The spellings of each category that has several."""
        spelt = ({self.spellings[value] for value in alike} for alike in self._alike)
        return sorted(sorted(names) for names in spelt if len(names) > 1)

    def is_prose(self) -> bool:
        """Say whether the cells have several words, or as many signs, and are seldom the same."""
        if not self.matches(r"\s|[^[:ascii:]]")[~self.missing].any():
            return False
        if 4 * len(self.values) < min(self.counts[~self.missing].sum(), 400):
            return False
        known = self.values.filter(~self.missing)[:1000]
        words = pc.count_substring_regex(known, r"\pL\pM*[^\pL\pM]*\s").to_numpy() + 1
        signs = pc.count_substring_regex(known, r"\p{Han}|\p{Hiragana}|\p{Thai}").to_numpy()
        return bool((words + signs / 2).mean() >= 4)

    @property
    def is_unnamed(self) -> bool:
        """Whether it has no heading of its own, as the row names that pandas and R write."""
        return _UNNAMED.fullmatch(self.heading.lower()) is not None

    def is_identifier(self) -> bool:
        """Say whether a column has an identifier's heading, and as many values as one would."""
        heading = self.heading
        named = looks_like_id(heading, "index", "key", "uuid", "mrn", "patient", "subject")
        named = named and not heading_key(heading).endswith(("name", "code"))
        if not (named or self.is_unnamed):
            return False
        known = ~self.missing
        fewest = max(min(ENOUGH_ROWS, len(self.codes)), self.counts[known].sum() / 20)
        return bool(known.sum() >= fewest and not self.matches(r"^-?\d*[.,]\d*[1-9]$").any())

    def matches(self, pattern: str) -> Array:
        """Return which values match a regular expression, in lower case."""
        return self._texts.matches(pattern)[self._span]

    def listed_in(self, cells: Iterable[str]) -> Array:
        """Return which values are among the cells that a user has listed."""
        return self._among([cell.lower() + end for cell in cells for end in ("", ".0", ",0")])

    def _among(self, words: Sequence[str]) -> Array:
        if not words:
            return np.zeros(len(self.values), bool)
        return self._texts.among(tuple(words))[self._span]

    @cached_property
    def _alike(self) -> list[list[int]]:
        """The values of each category."""
        key_of = answer_key if self.is_yes_no else spelling_key
        by_key = dict[str, list[int]]()
        for value in np.flatnonzero(~self.missing).tolist():
            by_key.setdefault(key_of(self.spellings[value]), []).append(value)
        categories = []
        for alike in by_key.values():
            if len(alike) > 1 and not self.is_yes_no and self._differ(alike, by_key):
                names = dict.fromkeys(self.spellings[value] for value in alike)
                categories += [[v for v in alike if self.spellings[v] == name] for name in names]
            else:
                categories.append(alike)
        return categories

    def _differ(self, alike: list[int], keys: dict[str, list[int]]) -> bool:
        """Two files may have two styles, so only spellings that are common in one file differ."""
        for counts in self._counts_by_file:
            common = {self.spellings[value] for value in alike if counts[value] >= _COMMON}
            if len(common) > 1 and may_differ(common, keys):
                return True
        return False

    @cached_property
    def _counts_by_file(self) -> list[Array]:
        return [self.counts_in(slice(*ends)) for ends in pairwise([0, *self._starts, None])]

    def _commonest(self, alike: list[int]) -> str:
        return min((-self.counts[value], self.spellings[value]) for value in alike)[1]
