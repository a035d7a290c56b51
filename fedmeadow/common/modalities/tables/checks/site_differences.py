"""Whether a column means the same at every site, and in new data as in training."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.columns import Declared
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import DeclarationError
from fedmeadow.common.modalities.tables.spec import FURTHEST, Column, ColumnSummary
from fedmeadow.common.names.spelling import category_key
from fedmeadow.common.text import some

Holders = Mapping[str, ColumnSummary]  # of one column, by client
_ENOUGH = 10  # rows
_DEVIATIONS = 2.0
_FACTOR = 8.0
_STRAYS = 0.05  # of a column's cells may lie outside what was declared


@dataclass(frozen=True)
class _Scale:
    mean: float
    deviation: float

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.deviation)

    def is_far_from(self, other: "_Scale") -> bool:
        """Say whether the two differ as pounds do from kilograms, or cents from euros."""
        small, large = sorted((self.size, other.size))
        spread = max(self.deviation, other.deviation)
        apart = abs(self.mean - other.mean) > _DEVIATIONS * spread + 1e-6 * large
        return apart or 0 < _FACTOR * small < large

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.deviation:.2g}"


def differences(name: str, holders: Holders) -> Iterator[str]:
    """Yield a sentence on each way in which some sites differ from the others."""
    large = {
        site: summary
        for site, summary in holders.items()
        if summary.known + summary.missing >= _ENOUGH
    }
    empty = [site for site, summary in large.items() if not summary.known]
    if empty:
        yield f"The column '{name}' is empty at {some(empty)}."
    yield from _other_scales(name, large)
    yield from _other_words(name, large)


def _other_scales(name: str, holders: Holders) -> Iterator[str]:
    scales = {}
    for site, summary in holders.items():
        if summary.holds != "categories" and summary.sums and summary.known >= _ENOUGH:
            mean, square = (total / summary.known for total in summary.sums)
            scales[site] = _Scale(mean, math.sqrt(max(square - mean**2, 0)))
    if len(scales) < 2 or all(holders[site].holds == "yes-no" for site in scales):
        return
    ranked = sorted(scales, key=lambda site: scales[site].size)
    rows = np.cumsum([holders[site].known for site in ranked])
    usual = ranked[int(np.searchsorted(rows, rows[-1] / 2))]
    odd = [
        f"{scales[site]} at {site}" for site in scales if scales[site].is_far_from(scales[usual])
    ]
    if odd:
        yield (
            f"The column '{name}' is on another scale at some sites: {some(odd)}, against "
            f"{scales[usual]} at {usual}. Check its unit, and how a missing value is written."
        )


def _other_words(name: str, holders: Holders) -> Iterator[str]:
    keys = {}
    for site, summary in holders.items():
        names = ("0", "1") if summary.holds == "yes-no" else summary.categories
        keys[site] = set(map(category_key, names))
    sites_with = Counter(key for held in keys.values() for key in held)
    alone = []
    for site, held in keys.items():
        shares_none = len(held) < len(sites_with) and all(sites_with[key] == 1 for key in held)
        if holders[site].categories and shares_none:
            alone.append(f"{site} ({some(holders[site].categories, 3)})")
    if alone:
        yield (
            f"In the column '{name}', no other site has any category of {some(alone)}. If they "
            "mean the same as the others', write them in one way."
        )


def unlike_training(origin: str, rows: Array, columns: Sequence[Column]) -> Iterator[str]:
    """Yield warnings on encoded `rows` that a finished model is to read."""
    for column, cells in zip(columns, rows.T, strict=True):
        known = cells[~np.isnan(cells)].astype(float)
        about = f"In {origin}, the column '{column.name}'"
        if not len(known):
            if len(cells) >= _ENOUGH or (len(cells) and not column.flagged):
                yield f"{about} is empty."
        elif column.categories:
            rare = 1 - sum(column.shares) if column.shares else 0
            unknown = int((known < 0).sum())
            if unknown > (2 * rare + 0.01) * len(known):
                yield (
                    f"{about} has a category that the model does not know in {unknown:,} of "
                    f"{len(cells):,} rows. It knows {some(column.categories, 10)}."
                )
        else:
            found = _Scale(known.mean(), known.std())
            usual = _Scale(column.mean, column.scale)
            enough = len(known) >= _ENOUGH and not column.yes_no
            far = abs(np.median(known) - usual.mean) > (4 * usual.deviation + column.yes_no)
            # Where training saw only rare departures from one value, its scale was a guess.
            is_guessed = np.median(known) == np.float32(usual.mean)
            if far or (enough and not is_guessed and found.is_far_from(usual)):
                yield f"{about} is {found}, and in training it was {usual}. Check its unit."


def unlike_declared(
    rows: Array, groups: Array, columns: Sequence[Declared], strict: bool, place: str
) -> Iterator[str]:
    """Hold one site's encoded `rows` against `data.columns`, and yield each misfit.

    None gives a figure, since the run is private. If `strict`, what the model would misread is
    refused, with `place` before the message.
    """
    for column, cells in zip(columns, rows.T, strict=True):
        known = cells[~np.isnan(cells)]
        patients = groups[~np.isnan(cells)]
        low, high = np.array(column.range or (0, len(column.categories)), np.float32)
        outside = (known < low) | (known > high)
        if outside.sum() <= _STRAYS * len(known):
            continue
        if column.range:
            what = "outside its range"
            cure = "Check its unit, widen the range, or list a code for unknown in data.missing."
            clipped = np.abs(known - (low + high) / 2) > FURTHEST * (high - low) / 4
            misread = outside if outside.mean() > 0.5 else clipped
        else:
            what = "none of its categories"
            cure = "Write them as they are declared, declare them, or list them in data.missing."
            misread = outside
        # A refusal is the server's to see, so a few patients are no ground for it.
        is_wrong = misread.mean() > _STRAYS and len(np.unique(patients[misread])) >= FLOOR
        fault = f"Many values of the column '{column.name}' are {what} in data.columns."
        if strict and is_wrong:
            raise DeclarationError(
                f"{place}{fault} {cure} With data.strict = false the run goes on."
            )
        yield fault
