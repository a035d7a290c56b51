"""Where a source's groups come from: a column, a pattern, DICOM headers, or a search."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.groups.candidates import Column, names_a_unit
from fedmeadow.common.data.groups.patterns import part_of, part_of_path
from fedmeadow.common.data.groups.search import Sample, find_unit
from fedmeadow.common.data.images import dicom
from fedmeadow.common.data.listing import Listing, SpareColumn, is_no_group, no_group
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import NoSuchColumnError
from fedmeadow.common.names.spelling import column_key, is_missing, number_key
from fedmeadow.common.tasks.labels import LabelForm

LOOKS_LIKE_A_GROUP = "looks like a group"
_MOST_ROWS = 20_000  # are searched. Pairs among two million rows still show in so many.
_MOST_CELLS = 2_000_000
_IF_SITES = 'The outer folders look like sites. If they are, set partition.scheme = "column".'
_NAMED = "(the group's id)"  # stands for the heading of the column of groups


class Groups(NamedTuple):
    """A source's groups.

    Attributes:
        cells: By row, its group's name, or None throughout if there are no groups.
        column: The heading of a column that was found to hold them, and so is no feature.
        from_headers: Whether DICOM headers have named them, which no message may quote.
    """

    cells: Sequence[str | None]
    column: str = ""
    from_headers: bool = False


class _Suspect(NamedTuple):
    """What may be the group: a column, a part of its cells, or with no heading one of the paths."""

    heading: str
    pattern: str = ""
    are_alike: bool = False
    is_person: bool = False


@dataclass(frozen=True)
class GroupChoice:
    """Some rows of a listing, whose groups are to be settled. The training rows come first.

    Attributes:
        listing: The source, whose notices and basis are told what was chosen.
        rows: Those that are used.
        train_count: The number of training rows.
        named: By row, its cell in the column of groups, or None.
        sites: By row, its site, or None.
        labels: By row, its class or the like.
        reading: The user's keys.
    """

    listing: Listing
    rows: list[int]
    train_count: int
    named: Sequence[str | None]
    sites: Sequence[str | None]
    labels: Array
    reading: Reading

    def groups(self) -> Groups:
        """Return the groups, and add a doubt if something else looks like them."""
        data = self.reading.data
        if data.group_pattern:
            return Groups(self._by_pattern(data.group_pattern))
        given = Groups(self.named)
        if data.group_column == NONE:
            return given
        if self.named[0] is None:
            given = self._from_headers() or given
        if data.as_0_3 or _repeat(given.cells):
            return given
        suspect = self._search()
        return self._settle(suspect, given) if suspect else given

    def _by_pattern(self, pattern: str) -> list[str]:
        has_column = self.named[0] is not None
        if not (has_column or self._paths):
            raise NoSuchColumnError(
                f"data.group-pattern: {self.listing.name} has neither a column of groups nor "
                "images with paths. Name the column that it is meant for with data.group-column.",
                "group",
            )
        heading = _NAMED if has_column else ""
        parts = self._cells(_Suspect(heading, pattern))
        for row, text, part in zip(self.rows, self._texts(heading), parts, strict=True):
            if text and not part:
                raise NoSuchColumnError(
                    f"{self.listing.where(row)}: data.group-pattern = '{pattern}' finds nothing in "
                    f"the {'group' if has_column else 'path'} '{text}'. It must fit every one.",
                    "group",
                )
        self.listing.add_to_basis("groups by data.group-pattern")
        return self._or_alone(parts)

    def _from_headers(self) -> Groups | None:
        listing = self.listing
        as_0_3 = self.reading.data.as_0_3
        if not listing.lists_files:  # the first stands for all, which take long to read
            first = next(listing.images(self.rows[:1]), ("", None))[1]
            if as_0_3 or isinstance(first, np.ndarray | None) or not dicom.is_dicom(first):
                return None
        patients = dicom.patients(listing.images(self.rows))
        if not patients:
            return None
        if as_0_3:  # which told 7 from 007
            numbers = {patient: str(number) for number, patient in enumerate(patients) if patient}
            patients = [numbers.get(patient, "") for patient in patients]
        listing.add_to_basis("groups from the patients in the DICOM headers")
        return Groups(self._or_alone(patients), from_headers=True)

    def _search(self) -> _Suspect | None:
        """Search the values, and failing that go by a heading such as lesion_id."""
        size = min(_MOST_ROWS, _MOST_CELLS // (len(self._spare) + 1))
        places = np.sort(np.random.default_rng(0).permutation(len(self.rows))[:size])
        rows = np.array(self.rows)[places]
        columns = [Column(name, pc.take(spare.cells, rows)) for name, spare in self._spare.items()]
        listed = {key for key, entry in self.reading.data.stated().items() if entry.is_kept}
        searched = [column for column in columns if column_key(column.heading) not in listed]
        paths = [self._paths[row] for row in rows] if self._paths else []
        has_column = self.named[0] is not None
        if has_column:  # the user's word stands, but the ids may hold more than the patient
            searched = [Column(_NAMED, pa.array(self._texts(_NAMED)).take(places))]
            paths = []
        images = self.listing.thumbnails
        texts = next((column.words_in for column in columns if column.is_prose), None)
        labels = np.unique(self.labels[places], return_inverse=True)[1]
        sites = np.unique([str(self.sites[place]) for place in places], return_inverse=True)[1]
        sample = Sample(
            columns=columns,
            paths=paths,
            sketch=(lambda chosen: images(rows[chosen].tolist())) if images else texts,
            are_images=images is not None,
            labels=labels,
            sites=sites,
        )
        unit = find_unit(sample, searched)
        if unit:
            candidate = unit.candidate
            return _Suspect(candidate.heading, candidate.pattern, True, unit.is_person)
        may_be_features = self.listing.label_form is LabelForm.TABLE
        for column in searched:
            if names_a_unit(column, may_be_features):
                return _Suspect(column.heading)
        return None

    def _settle(self, suspect: _Suspect, given: Groups) -> Groups:
        """Keep a unit together if it is certain, and otherwise say which keys settle it."""
        cells = self._cells(suspect)
        trained = set(cells[: self.train_count]) - {""}
        scored = set(cells[self.train_count :]) - {""}
        is_divided = not trained.isdisjoint(scored)
        is_kept_apart = bool(trained and scored) and not is_divided
        known = len(cells) - cells.count("")
        found = (
            f"{self._in_words(suspect)} {LOOKS_LIKE_A_GROUP}: {known:,} examples share "
            f"{len(trained | scored):,} values."
        )
        notices = self.listing.notices
        column = "" if suspect.heading == _NAMED else suspect.heading
        if (suspect.is_person and not is_divided) or (suspect.are_alike and is_kept_apart):
            kept = "Each is kept on one side of every split."
            notices.note(f"{found} {kept} To settle it yourself, set {_keys(suspect)}")
            return Groups(self._or_alone(cells), column)
        if is_kept_apart:
            harm = "the intervals are too narrow, and data.validation divides groups"
        elif trained:
            harm = "one group is both trained and tested on, and the scores are too high"
        else:
            harm = "the intervals are too narrow"
        text = f"{found} If it is ignored, {harm}. Set {_keys(suspect)}"
        if self.listing.inner_names:
            text = f"{_IF_SITES} {text}"
        if is_kept_apart:
            notices.note(text)
        else:
            notices.doubt(text)
        return given._replace(column=column)

    def _in_words(self, suspect: _Suspect) -> str:
        name = self.listing.name
        if not suspect.heading:
            return f"A part of the images' paths in {name}"
        if suspect.heading == _NAMED:
            return f"A part of the ids in the group column of {name}"
        start = "A part of the column" if suspect.pattern else "The column"
        return f"{start} '{suspect.heading}' of {self._spare[suspect.heading].origin}"

    def _cells(self, suspect: _Suspect) -> list[str]:
        """Return its value in each row, or nothing where a row has none."""
        texts = self._texts(suspect.heading)
        if not suspect.pattern:
            return texts
        pattern = re.compile(suspect.pattern)
        find = part_of if suspect.heading else part_of_path
        parts = {text: find(text, pattern) for text in set(texts)}
        return [parts[text] for text in texts]

    def _texts(self, heading: str) -> list[str]:
        if not heading:
            return [self._paths[row] for row in self.rows]
        if heading == _NAMED:
            return ["" if cell is None or is_no_group(cell) else cell for cell in self.named]
        cells = pc.take(self._spare[heading].cells, self.rows).to_pylist()
        gaps = set(filter(is_missing, set(cells)))
        return ["" if cell in gaps else cell for cell in cells]

    def _or_alone(self, cells: Sequence[str]) -> list[str]:
        return [cell or no_group(row) for row, cell in zip(self.rows, cells, strict=True)]

    @cached_property
    def _paths(self) -> Sequence[str]:
        paths = self.listing.paths()
        return paths if paths and all(paths[row] for row in self.rows) else []

    @cached_property
    def _spare(self) -> dict[str, SpareColumn]:
        """The spare columns by heading. Several tables may each have some of a column's cells."""
        columns: dict[str, SpareColumn] = {}
        for origin, heading, written in self.listing.spare_columns():
            cells = pa.array(written, pa.string())
            if heading in columns:
                cells = pc.if_else(pc.equal(cells, ""), columns[heading].cells, cells)
            columns[heading] = SpareColumn(origin, heading, cells)
        return columns


def _repeat(cells: Sequence[str | None]) -> bool:
    """Say whether any two rows share a group. If none do, the true groups may lie elsewhere."""
    names = list(filter(None, cells))
    return len(set(map(number_key, set(names)))) < len(names)


def _keys(suspect: _Suspect) -> str:
    """Return the keys that make it the group, as TOML, and the one that says that it is none."""
    pattern = f"data.group-pattern = '{suspect.pattern}'"
    if suspect.heading == _NAMED:
        return f"{pattern}, or '.+' if each whole id is a group."
    keys = [pattern] if suspect.pattern else []
    if suspect.heading:
        keys.insert(0, f"data.group-column = {json.dumps(suspect.heading, ensure_ascii=False)}")
    way_out = 'data.group-column = "none"' if suspect.pattern else '"none"'
    return f"{' and '.join(keys)}, or {way_out} if it is none."
