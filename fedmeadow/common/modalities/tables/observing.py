"""A table's columns as a description of the cohort takes them, and its figures as summaries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.modalities.observed import Observed, Profile
from fedmeadow.common.modalities.sources import Portion
from fedmeadow.common.modalities.tables.source import TableSource
from fedmeadow.common.modalities.tables.spec import LEFT_OUT, ONE_EACH, ColumnSummary
from fedmeadow.common.names.spelling import column_key

_UNLIKE = "a site's files hold them as different types"


def observe_columns(portions: Sequence[Portion], rows: Array, groups: Array) -> list[Observed]:
    """Return the columns of some rows of a pool. `groups` has the group of each of its rows."""
    found: dict[str, Observed] = {}
    for portion in portions:
        here = (portion.start <= rows) & (rows < portion.stop)
        if not here.any():
            continue
        source_rows = portion.stored.rows[portion.places_of(rows)]
        for part in _of_source(portion.stored.source, source_rows, groups[rows[here]]):
            blank = Observed(part.name, "nothing", np.full(len(rows), np.nan))
            key = column_key(part.name)
            found[key] = _with_part(found.get(key, blank), part, here)
    return list(found.values())


def _of_source(source: TableSource, rows: Array, groups: Array) -> Iterator[Observed]:
    for heading, blank in source.blank_summaries(rows, groups, FLOOR).items():
        suspected = LEFT_OUT["patients"] if ONE_EACH in blank.remarks else ""
        if blank.holds == "yes-no":
            is_worded = bool(source.values.cells(heading).yes_or_no.any())
            answers = source.values.numbers(heading)[rows]
            yield Observed(blank.name, "yes-no", answers, is_worded=is_worded)
        elif blank.holds == "numbers":
            numbers = source.values.numbers(heading)[rows]
            yield Observed(
                blank.name,
                "numbers",
                numbers,
                unit=blank.unit or "",
                missing_codes=blank.missing_codes,
                suspected=suspected,
            )
        elif blank.holds == "categories" and not suspected:
            names, places = source.values.cells(heading).categories
            values = np.where(places[rows] < 0, np.nan, places[rows])
            yield Observed(blank.name, "categories", values, names)
        else:
            reason = LEFT_OUT.get(blank.holds, suspected)
            yield Observed(blank.name, "nothing", np.full(len(rows), np.nan), left_out=reason)


def _with_part(whole: Observed, part: Observed, here: Array) -> Observed:
    """Return a column with the rows of one more source or split."""
    if whole.left_out or part.holds == "nothing":
        return replace(whole, left_out=whole.left_out or part.left_out)
    if whole.holds != "nothing" and bool(whole.categories) != bool(part.categories):
        return replace(whole, holds="nothing", left_out=_UNLIKE)
    names = list(dict.fromkeys((*whole.categories, *part.categories)))
    values = whole.values.copy()
    values[here] = part.values
    if part.categories:
        moved = np.array([*map(names.index, part.categories), np.nan])
        values[here] = moved[np.nan_to_num(part.values, nan=-1).astype(int)]
    holds = whole.holds if whole.holds == "numbers" else part.holds
    codes = (*whole.missing_codes, *part.missing_codes)
    return replace(part, holds=holds, values=values, categories=names, missing_codes=codes)


def summary_of(profile: Profile) -> ColumnSummary:
    """Return a column's rounded figures as the checks between sites take them."""
    known = max(profile.known, sum(profile.counts.values()))
    figures: dict[str, object] = {"known": known, "missing": profile.missing}
    figures["categories" if profile.holds == "categories" else "codes"] = profile.counts
    figures["has_rare_values"] = 0 < sum(profile.counts.values()) < known
    if profile.moments:
        mean, deviation = profile.moments
        figures["sums"] = (known * mean, known * (mean**2 + deviation**2))
    return ColumnSummary.model_validate({"name": profile.name, "holds": profile.holds} | figures)
