"""The search for a unit that repeats, such as a patient, in a source that names no groups.

The values decide, by the test in `likeness`. A heading and the layout of the rows are hints, which
only move how much likeness it takes.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.groups.candidates import Candidate, Column, path_candidates
from fedmeadow.common.data.groups.likeness import Likeness, Trials, draw_trials, standardised
from fedmeadow.common.names.column_kinds import naming_of

_MOST_COMPARED = 64  # columns
_MOST_TRIALS = 400
_MOST_DECODED = 150  # trials, where each needs three images
_LARGEST_UNIT = 30  # rows. A larger one with a single label may well be a sub-class.
_PERSON = re.compile(r"(?<![a-z])(patient|pat|subject|subj|sub|person|participant)[-_ ]?\d", re.I)

# By the balance of the hints: the share of the variance that a unit explains, or else the weight of
# the columns that are constant within it. Either is enough.
_NEEDED = {-2: (0.75, 12), -1: (0.6, 8), 0: (0.45, 4), 1: (0.35, 3), 2: (0.2, 2)}


@dataclass(frozen=True)
class Sample:
    """Some rows of a source, in their order, with all that could show them to be alike.

    Attributes:
        columns: Those that have no role.
        paths: Each row's image, if the images have names.
        sketch: Returns a few numbers that describe the image or the text, for some of the rows.
        are_images: Whether the inputs are images, so that the columns do not hold them.
        labels: Each row's class or the like, numbered from 0.
        sites: Each row's site, numbered from 0.
    """

    columns: Sequence[Column]
    paths: Sequence[str]
    sketch: Callable[[Array], Array] | None
    are_images: bool
    labels: Array
    sites: Array

    @property
    def strata(self) -> Array:
        """A number for each row's site and class."""
        strata: Array = self.sites * (self.labels.max() + 1) + self.labels
        return strata


@dataclass(frozen=True)
class Unit:
    """A candidate that has passed.

    Attributes:
        candidate: Its column or its part.
        hints: The balance of the hints.
        share: How much of the variance it explains.
        is_person: Whether its heading or its values also say that it is a person.
    """

    candidate: Candidate
    hints: int
    share: float
    is_person: bool


def find_unit(sample: Sample, searched: Sequence[Column]) -> Unit | None:
    """Return the unit that one of the `searched` columns or a part of the paths names, if any."""
    candidates = [candidate for column in searched for candidate in column.candidates()]
    if sample.paths:
        candidates += path_candidates(sample.paths)
    spelt_out = list(filter(_spells_out_people, candidates))
    if spelt_out:
        return Unit(min(spelt_out, key=lambda candidate: candidate.count), 0, 0.0, is_person=True)
    units = list(_passing(sample, _with_trials(sample, candidates)))
    if not units:
        return None
    best = max(units, key=lambda unit: (unit.is_person, unit.hints, round(unit.share, 1)))
    # A slide's images at one zoom are alike too, but it is the slide that must stay whole.
    wider = [unit for unit in units if _is_wider(unit, best)]
    return min(wider, key=lambda unit: unit.candidate.count, default=best)


def _spells_out_people(candidate: Candidate) -> bool:
    """Say whether its values repeat and read like patient012, which needs no further test."""
    if not candidate.examples or not 3 <= candidate.count < (candidate.codes >= 0).sum():
        return False
    return all(map(_PERSON.search, filter(None, candidate.examples)))


def _with_trials(sample: Sample, candidates: Sequence[Candidate]) -> list[tuple[Candidate, Trials]]:
    """Return the candidates that repeat as a unit would. Of equal parts, only the first counts."""
    is_original = _originals(sample)
    most = _MOST_DECODED if sample.are_images else _MOST_TRIALS
    rng = np.random.default_rng(0)
    seen = set()
    tried = []
    for candidate in candidates:
        if candidate.pattern:
            key = (candidate.heading, candidate.firsts.tobytes())
            if key in seen:
                continue
            seen.add(key)
        # Each site, and each class folder, may count its patients from 1.
        for codes in candidate.ways_to_count(sample.sites if candidate.heading else sample.strata):
            trials = draw_trials(np.where(is_original, codes, -1), most, rng)
            if trials:
                tried.append((candidate, trials))
    return tried


def _originals(sample: Sample) -> Array:
    """Return which rows are no copy of an earlier one. Copies make any column look like a unit."""
    count = len(sample.labels)
    if sample.are_images:
        return np.ones(count, bool)
    rng = np.random.default_rng(0)
    hashes = np.zeros(count, np.int64)
    for column in sample.columns:
        if not column.counts_rows:
            hashes ^= rng.integers(1 << 62, size=len(column.cells))[column.codes]
    return np.isin(np.arange(count), np.unique(hashes, return_index=True)[1])


def _passing(sample: Sample, tried: Sequence[tuple[Candidate, Trials]]) -> Iterator[Unit]:
    if not tried:
        return
    compared = _compared(sample.columns)
    values = np.array([column.values for column in compared]).reshape(-1, len(sample.labels)).T
    columns = standardised(values, sample.strata)
    varies = columns.any(0)
    headings = np.array([column.heading for column in compared], str)
    # Many things share a sex or a region, but few share a weight.
    weights = np.array([2 if column.is_measurement else 1 for column in compared])
    sketches = _sketches(sample, [trials for _, trials in tried])
    sketch_varies = np.asarray(sketches.any(0))
    for candidate, trials in tried:
        others = varies & (headings != candidate.heading)
        likeness = Likeness.of(columns, trials)
        share = likeness.share(others)
        if sample.sketch:
            share = max(share, Likeness.of(sketches, trials).share(sketch_varies))
        constants = weights[others & likeness.constant()].sum()
        label_share = 0.0
        if _labels_tell(candidate, sample.labels):
            of_labels = Likeness.of_classes(sample.labels, trials)
            constants += 2 * of_labels.constant(tolerance=0.3).sum()
            label_share = of_labels.share(np.ones(1, bool), fewest=1)
        if not (share or constants or label_share):
            continue
        hints = candidate.hints()
        if hints >= max(_NEEDED):  # any good predictor has like labels, so those need most hints
            share = max(share, label_share)
        least_share, least_constants = _NEEDED[min(max(hints, min(_NEEDED)), max(_NEEDED))]
        if share >= least_share or constants >= least_constants:
            is_person = not candidate.pattern and naming_of(candidate.heading) in ("number", "word")
            yield Unit(candidate, hints, share, is_person)


def _compared(columns: Sequence[Column]) -> list[Column]:
    """Return the first columns, where a person's own facts usually are, and some of the rest."""
    telling = [column for column in columns if not column.counts_rows]
    half = _MOST_COMPARED // 2
    rest = telling[half:]
    return telling[:half] + rest[:: len(rest) // half + 1]


def _sketches(sample: Sample, all_trials: Sequence[Trials]) -> Array:
    """Return the standardised sketches by row. Only those that a trial needs are made."""
    if not sample.sketch:
        return np.zeros((len(sample.labels), 0))
    rows = np.unique(np.concatenate([np.concatenate(trials) for trials in all_trials]))
    made = standardised(sample.sketch(rows), sample.strata[rows])
    sketches = np.zeros((len(sample.labels), made.shape[1]))
    sketches[rows] = made
    return sketches


def _labels_tell(candidate: Candidate, labels: Array) -> bool:
    """Say whether like labels are evidence. Files are sorted and named by their labels anyway."""
    is_small = len(labels) <= _LARGEST_UNIT * candidate.count
    return bool(candidate.heading) and is_small and candidate.count >= 3 * (labels.max() + 1)


def _is_wider(unit: Unit, other: Unit) -> bool:
    """Say whether each of a unit's values holds several of the other's."""
    wide = unit.candidate
    narrow = other.candidate
    if 1.5 * wide.count > narrow.count or (wide.heading != narrow.heading and unit.hints < 1):
        return False
    return bool((wide.codes == wide.codes[narrow.firsts]).mean() > 0.95)
