"""Whether the rows that a finished model is to read are written as its training rows were.

These checks refuse a file or warn of it. None changes an answer, which depends on its row alone.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.rows.mapping import sites_of
from fedmeadow.common.modalities.tables.checks.codes import Codes, recoding_cure
from fedmeadow.common.modalities.tables.checks.faults import ENOUGH, Fault, settle
from fedmeadow.common.modalities.tables.checks.scales import Scale
from fedmeadow.common.modalities.tables.checks.units import conversion_cure
from fedmeadow.common.modalities.tables.spec import Column, code_of
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_FEWEST_UNKNOWN = 5  # rows; fewer are answered, with a caveat
_FAR = 4.0  # deviations. New rows may be a selection, and so get more room than a site does.
_SLIP = 10.0  # times as far from the median as the middle rows are from each other


def check_new_rows(
    values: Values, rows: Array, inputs: Array, columns: Sequence[Column], notices: Notices
) -> None:
    """Refuse some `rows` of a table, which `inputs` encodes, if the model would misread them.

    Among the other sites' rows, those of one site would not show, so each site is tried too.
    """
    faults = list(_unlike_training(values, rows, inputs, columns))
    sites = dict(_sites_among(values, rows))
    at_sites = []
    for site, chosen in sites.items():
        found = _unlike_training(values, rows[chosen], inputs[chosen], columns, site)
        at_sites += [fault for fault in found if fault.cure]
    # A cure for all rows would spoil those of the sites that are right.
    wrong_sites = Counter(fault.column for fault in at_sites)
    refused = {fault.column for fault in faults if fault.cure}
    placed = {name for name in wrong_sites if wrong_sites[name] < len(sites) or name not in refused}
    faults = [fault for fault in faults if fault.column not in placed]
    settle([fault for fault in at_sites if fault.column in placed] + faults, values.data, notices)


def _sites_among(values: Values, rows: Array) -> Iterator[tuple[str, Array]]:
    """Yield each site that has enough of the rows, but not all, with their places among them."""
    sites = sites_of(values.table, values.data)
    if not sites:
        return
    names, places = sites
    order = np.argsort(places[rows], kind="stable")
    ends = np.cumsum(np.bincount(places[rows], minlength=len(names)))
    for name, chosen in zip(names, np.split(order, ends[:-1]), strict=True):
        if name and ENOUGH <= len(chosen) < len(rows):
            yield name, chosen


def _unlike_training(
    values: Values, rows: Array, inputs: Array, columns: Sequence[Column], site: str = ""
) -> Iterator[Fault]:
    place = f"{values.table.name}, at {site}" if site else values.table.name
    for column, cells in zip(columns, inputs.T, strict=True):
        known = cells[~np.isnan(cells)].astype(float)
        about = f"In {place}, the column '{column.name}'"
        if not len(known):
            if len(cells) >= ENOUGH or (len(cells) and not column.flagged):
                yield Fault(column.name, f"{about} is empty.")
        elif column.categories:
            yield from _unknown_categories(column, known, values, rows, about, site)
        else:
            codes = list(_other_codes(column, known, about, site))
            yield from codes or _other_unit(column, known, about, site)


def _unknown_categories(
    column: Column, known: Array, values: Values, rows: Array, about: str, site: str
) -> Iterator[Fault]:
    rare = 1 - sum(column.shares) if column.shares else 0  # of the training rows, with the gaps
    unknown = int((known < 0).sum())
    share = unknown / len(known)
    if share <= 0.01 or (share <= 2 * rare and not column.flagged):
        return
    names, places = values.cells(column.name).categories
    found = _codes(Counter(names[place] for place in places[rows] if place >= 0))
    shares = column.shares or [0.0] * len(column.categories)  # declared ones have none
    trained = Codes(dict(zip(column.categories, shares, strict=True)), len(known))
    is_wrong = share > 0.5 or (share > 0.1 and trained.lacked_by(found))
    # Of two categories, one may have been too rare to be named. The model knows it as the other.
    is_the_other = rare > 0 and len(column.categories) == 1 and len(found.keys - trained.keys) == 1
    is_refused = is_wrong and unknown >= _FEWEST_UNKNOWN and not (column.differs or is_the_other)
    yield Fault(
        column.name,
        f"{about} has a category that the model does not know in {unknown:,} of {len(rows):,} "
        f"rows. It has {some(found.shares)}, and the model knows {some(column.categories, 10)}.",
        recoding_cure(site, column.name, found, trained) if is_refused else "",
    )


def _other_codes(column: Column, known: Array, about: str, site: str) -> Iterator[Fault]:
    """Yield a fault if a column of a few numbers has new ones in place of the usual."""
    trained = dict(column.codes)
    numbers, counts = np.unique(known, return_counts=True)
    if not 1 < len(numbers) <= len(trained):
        return
    found = _codes(Counter(dict(zip(map(code_of, numbers), counts.tolist(), strict=True))))
    unknown = sum(share for code, share in found.shares.items() if code not in trained)
    is_new = unknown > 0.1 and unknown * len(known) >= _FEWEST_UNKNOWN
    usual = Codes(trained, len(known))
    if is_new and usual.lacked_by(found):
        yield Fault(
            column.name,
            f"{about} has the codes {some(found.shares)}, and in training it had {some(trained)}.",
            "" if column.differs else recoding_cure(site, column.name, found, usual),
        )


def _other_unit(column: Column, known: Array, about: str, site: str) -> Iterator[Fault]:
    median = np.median(known)
    middle = np.quantile(known, 0.9, method="lower") - np.quantile(known, 0.1, method="higher")
    bulk = known[np.abs(known - median) <= _SLIP * middle] if len(known) >= ENOUGH else known
    found = Scale(bulk.mean(), bulk.std(), len(bulk))
    trained = Scale(column.mean, column.scale)
    text = f"{about} is {found}, and in training it was {trained}."
    is_far = abs(median - trained.mean) > _FAR * trained.deviation + column.yes_no
    is_plain = False
    is_odd = is_far
    if len(known) >= ENOUGH and not (found.is_constant or column.yes_no):
        is_plain = is_far and found.is_apart_from(trained, _FAR)
        if column.measured:  # a declared range says little of where in it the values lie
            is_plain = is_plain or found.is_multiple_of(trained)
            is_odd = is_odd or found.is_of_another_size(trained)
    if is_plain and not column.differs:
        yield Fault(column.name, text, conversion_cure(site, column.name, found, trained))
    elif is_odd or is_plain:
        yield Fault(column.name, f"{text} Check its unit.")


def _codes(counts: Counter[str]) -> Codes:
    rows = counts.total()
    return Codes({code: count / rows for code, count in counts.most_common()}, rows)
