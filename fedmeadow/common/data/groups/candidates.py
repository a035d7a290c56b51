"""The columns, parts of ids and parts of paths that could name a repeated unit."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import as_mask, distinct
from fedmeadow.common.data.groups.likeness import effective_count
from fedmeadow.common.data.groups.patterns import id_patterns, part_of, path_patterns
from fedmeadow.common.names.column_kinds import names_a_person
from fedmeadow.common.names.column_roles import heading_key, looks_like_id
from fedmeadow.common.names.words import MISSING_FEATURE

_UNITS = (
    "patient|subject|lesion|case|person|participant|slide|specimen|animal|study|exam|video|mrn|pid"
)
_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\w{1,3}[-/.](\d\d)?\d\d)([T ].*)?$|^\d\d?:\d\d"
_BIRTH = "birth|born|^dob$|geburt|naiss|nacim|nasci"
# With each pattern, the most endings that leave a gap between one patient's numbers and the next's.
_BEFORE_VISITS = {r"^(\d+)[.,]": 99, r"^(\d+)\d$": 8, r"^(\d+)\d\d$": 80, r"^(\d+)\d{3}$": 800}
_LONGEST_ID = 100  # characters
_SHORTEST_HASH = 100_000
_SHOWN = 200  # cells, which show what parts all have
_WHOLE_NAME = "|[^/]+$"  # for the few cells that lack the part


class Column:
    """A sample of a column's cells, read roughly: enough to tell which rows are alike.

    Attributes:
        heading: The column's.
        cells: Its different cells.
        codes: By row, the place of its cell among them.
    """

    def __init__(self, heading: str, column: pa.StringArray) -> None:
        self.heading = heading
        self.cells, self.codes = distinct(column)

    @cached_property
    def known(self) -> Array:
        """Which of the different cells are not missing."""
        return ~self.matches(MISSING_FEATURE)

    @cached_property
    def numbers(self) -> Array | None:
        """Each different cell's number, with NaN for a word, if nearly all cells are numbers."""
        with suppress(pa.ArrowInvalid):  # the usual case, in which a pattern would take longer
            return np.asarray(self.cells.cast(pa.float64()))
        is_number = self.matches(_NUMBER)
        if is_number.sum() <= 0.8 * self.known.sum():
            return None
        written = pc.replace_substring(pc.if_else(is_number, self.cells, "nan"), ",", ".")
        numbers: Array = written.cast(pa.float64()).to_numpy()
        return numbers

    @property
    def values(self) -> Array:
        """A number a row. Words are in a shuffled order, so that only their equality counts."""
        numbers = self.numbers
        if numbers is None:
            numbers = np.random.default_rng(0).permutation(len(self.cells))
        values: Array = numbers[self.codes]
        return values

    @cached_property
    def has_fractions(self) -> bool:
        """Whether it holds numbers that no id is: not whole, or negative and short for a hash."""
        numbers = self.numbers
        if numbers is None:
            return False
        is_short_negative = (numbers < 0) & (numbers > -_SHORTEST_HASH)
        return bool(((np.floor(numbers) < numbers) | is_short_negative).any())

    @property
    def is_measurement(self) -> bool:
        """Whether it holds more different numbers than codes usually do."""
        return self.numbers is not None and len(self.cells) >= 10

    @property
    def counts_rows(self) -> bool:
        """Whether it could be the rows' own id, which says nothing of their likeness."""
        return len(self.cells) == len(self.codes) and not (self.has_fractions or self.is_prose)

    @cached_property
    def is_prose(self) -> bool:
        """Whether its cells are texts, and seldom the same."""
        if self.numbers is not None:
            return False
        lengths = pc.utf8_length(self.cells).to_numpy()
        has_spaces = self.matches(r"\s.*\s|\p{Han}").mean() > 0.5
        return bool(has_spaces and lengths.mean() >= 20 and 4 * len(lengths) > len(self.codes))

    def words_in(self, rows: Array) -> Array:
        """Return a few numbers for each of these rows, which are close if they share words."""
        sums = np.zeros((len(rows), 32))
        for place, text in enumerate(self.cells.take(self.codes[rows]).to_pylist()):
            words = set(re.findall(r"\w+", text.lower()))
            hashes = b"".join(blake2b(word.encode(), digest_size=4).digest() for word in words)
            signs = np.unpackbits(np.frombuffer(hashes, np.uint8)).reshape(-1, 32) - 0.5
            sums[place] = signs.sum(0) / np.sqrt(max(len(words), 1))
        return sums

    def candidates(self) -> Iterator["Candidate"]:
        """Yield the column if it holds whole numbers or short words, and each part of its ids."""
        if self.numbers is not None:
            if not self.has_fractions:
                yield self._as_numbers(self.numbers)
            yield from self._before_visits()
            return
        if not self.known.any():
            return
        if self.matches(DATE)[self.known].mean() > 0.5:
            if re.search(_BIRTH, heading_key(self.heading)):  # other days are shared by strangers
                days = pc.if_else(self.known, self.cells, "").to_pylist()
                yield Candidate(self.heading, "", _in_natural_order(days)[self.codes])
            return
        if pc.mean(pc.utf8_length(self.cells)).as_py() > _LONGEST_ID or self.is_prose:
            return
        cells = pc.if_else(self.known, self.cells, "").to_pylist()
        yield Candidate(self.heading, "", _in_natural_order(cells)[self.codes], cells[:_SHOWN])
        if self.matches(r"\d")[self.known].mean() > 0.5:
            yield from _parts(self.heading, cells, self.codes, id_patterns)

    def _before_visits(self) -> Iterator["Candidate"]:
        """Yield the start of numbers whose last digits count visits, as in 309.2 or 30902."""
        if len(self.cells) < len(self.codes) or not self.matches(r"^\d+([.,]\d\d?)?$").all():
            return
        cells = self.cells.to_pylist()
        for pattern, most_visits in _BEFORE_VISITS.items():
            compiled = re.compile(pattern)
            starts = [part_of(cell, compiled) for cell in cells]
            if not all(starts):
                continue
            visits = {cell.removeprefix(start) for cell, start in zip(cells, starts, strict=True)}
            codes = _in_natural_order(starts)[self.codes]
            # A count of the rows has every ending, and a measurement has more than any start has.
            if len(visits) <= min(most_visits, np.bincount(codes).max() + 1):
                yield Candidate(self.heading, pattern, codes)

    def _as_numbers(self, numbers: Array) -> "Candidate":
        is_known = np.isfinite(numbers)
        known = numbers[is_known]
        ranks = np.where(is_known, np.unique(numbers, return_inverse=True)[1], -1)
        # Ids are counted up, or else they are long.
        is_serial = (
            not len(known) or np.ptp(known) < 3 * len(known) or (abs(known) >= 1000).mean() > 0.5
        )
        return Candidate(self.heading, "", ranks[self.codes], is_quantity=not is_serial)

    def matches(self, pattern: str) -> Array:
        """Return which of the different cells match a regular expression, in any case."""
        return as_mask(pc.match_substring_regex(self.cells, pattern, ignore_case=True))


@dataclass(frozen=True)
class Candidate:
    """One way to put rows together.

    Attributes:
        heading: That of its column, or nothing for the images' paths.
        pattern: What finds it in a cell or a path, or nothing for the whole cell.
        codes: By row, the rank of its value, or -1 if it has none.
        examples: Some of its values, if they are not plain numbers.
        is_quantity: Whether its numbers are spread as those of a measurement are.
    """

    heading: str
    pattern: str
    codes: Array
    examples: Sequence[str] = ()
    is_quantity: bool = False

    @property
    def count(self) -> int:
        """The number of its values."""
        return int(self.codes.max()) + 1

    @cached_property
    def firsts(self) -> Array:
        """By row, the first row that has its value."""
        _, firsts, places = np.unique(self.codes, return_index=True, return_inverse=True)
        by_row: Array = firsts[places]
        return by_row

    def ways_to_count(self, holders: Array) -> Iterator[Array]:
        """Yield its codes, and others in which a value is another unit at each of the `holders`."""
        yield self.codes
        if holders.any() and (holders != holders[self.firsts]).any():
            apart = np.unique(holders * self.count + self.codes, return_inverse=True)[1]
            yield np.where(self.codes >= 0, apart, -1)

    def hints(self) -> int:
        """Return the signs that it is a unit, less those that it is an ordinary column."""
        codes = self.codes[self.codes >= 0]
        sizes = np.bincount(codes)
        count = effective_count(codes)
        if self.heading:
            is_named = looks_like_a_unit(self.heading)
            repeats_in_a_row = np.count_nonzero(np.diff(codes) == 0)
            is_in_runs = bool(repeats_in_a_row >= 0.8 * (len(codes) - len(sizes)))
        else:  # files are sorted, so their order says nothing
            is_named = all(re.search(r"\d", example) for example in self.examples)
            is_in_runs = False
        is_even = sizes.mean() >= 2 and sizes.var() < 0.3 * sizes.mean()  # more so than by chance
        are_many_and_small = count >= 50 and 1.5 <= sizes.mean() <= 20
        signs_for = [is_named, is_in_runs, is_even, are_many_and_small]
        is_lopsided = count < 0.6 * len(sizes)
        signs_against = [self.is_quantity, is_lopsided, sizes.mean() < 1.5, count < 20, count < 8]
        return sum(map(int, signs_for)) - sum(map(int, signs_against))


def looks_like_a_unit(heading: str) -> bool:
    """Say whether a heading hints at a unit, as those of ids do, and not at a code or a name."""
    key = heading_key(heading)
    is_id = looks_like_id(heading) and not key.endswith(("name", "code"))
    return is_id or names_a_person(heading) or bool(re.fullmatch(rf"({_UNITS})s?", key))


def names_a_unit(column: Column, may_be_feature: bool) -> bool:
    """Say whether a column repeats, and has a heading that is reason enough to ask about it.

    One that may be a feature needs a clearer heading, since its values have had their say.
    """
    key = heading_key(column.heading)
    if may_be_feature and not re.search(_UNITS, key):
        return False
    count = int(column.known.sum())
    rows = int(column.known[column.codes].sum())
    if not 3 <= count < rows:
        return False
    has_many = count >= max(10, rows / 20)
    if re.fullmatch(rf"({_UNITS})s?", key):
        return has_many or not may_be_feature
    if re.search(rf"({_UNITS})s?(u?id|no|nr|number|code)$", key) and "lipid" not in key:
        return has_many or not may_be_feature or key.endswith("id")
    if may_be_feature or not has_many:
        return False
    are_codes = column.matches(r"^\pL+[-_ ]?\d{2,}$")[column.known].all()
    return looks_like_a_unit(column.heading) or bool(are_codes)


def path_candidates(paths: Sequence[str]) -> Iterator[Candidate]:
    """Yield each folder of the paths, and each part of the files' names."""
    return _parts("", paths, np.arange(len(paths)), path_patterns)


def _parts(
    heading: str,
    cells: Sequence[str],
    codes: Array,
    patterns: Callable[[Sequence[str]], Iterable[str]],
) -> Iterator[Candidate]:
    known = list(filter(None, cells))
    shown = known[:: len(known) // _SHOWN + 1]
    for pattern in patterns(shown):
        compiled = re.compile(pattern)
        if sum(map(bool, map(compiled.search, shown))) < len(shown) / 2:
            continue
        parts = [part_of(cell, compiled) for cell in cells]
        if parts.count("") > cells.count(""):
            pattern += _WHOLE_NAME
            compiled = re.compile(pattern)
            parts = [part_of(cell, compiled) for cell in cells]
        if len(set(parts)) < len(set(cells)):
            examples = parts[:: len(parts) // _SHOWN + 1]
            yield Candidate(heading, pattern, _in_natural_order(parts)[codes], examples)


def _in_natural_order(names: Sequence[str]) -> Array:
    """Return each name's rank, with 9 before 10, or -1 for an empty one."""
    ordered = sorted(set(names) - {""}, key=lambda name: (len(name), name))
    ranks = {name: rank for rank, name in enumerate(ordered)}
    return np.array([ranks.get(name, -1) for name in names])
