"""Whether a column alone tells the label. A client tests its rows, and the server judges."""

from collections.abc import Iterator

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.tables.checks.faults import Fault, as_toml
from fedmeadow.common.modalities.tables.spec import Holders
from fedmeadow.common.names.column_kinds import Remark
from fedmeadow.common.text import some

SURELY: Remark = "gives the label away"
PERHAPS: Remark = "separates the labels"
_GIVEN_AWAY = 0.02  # of the errors that the commonest class would make
_FEWEST = 10  # such errors, to test a column at all
# With fewer, a good measurement can make no error by luck, as a petal's length does on irises.
_SURE_BY_CODES = 20
_SURE_BY_MEASUREMENT = 100
_FEW_VALUES = 10
_MOST_CODES = 50
_SAME_RANKS = 0.998  # a correlation that only a copy of the target has


def gives_label_away(name: str, holders: Holders) -> Iterator[Fault]:
    """Yield a fault if some client's rows show that."""
    rows = {client: summary.known + summary.missing for client, summary in holders.items()}
    sure = [client for client, summary in holders.items() if SURELY in summary.remarks]
    unsure = [client for client, summary in holders.items() if PERHAPS in summary.remarks]
    clients = sure + unsure
    if not clients:
        return
    # One small site cannot rule out luck. Most of several can, and so can all the data there is.
    is_plain = sure or 3 * sum(rows[client] for client in unsure) > 2 * sum(rows.values())
    place = f" at {some(clients)}" if len(clients) < len(holders) else ""
    yield Fault(
        name,
        f"The column '{name}'{place} alone tells the label of nearly every training row, by its "
        "values or by where it is empty.",
        leave_out(name) if is_plain else "",
        "known_beforehand",
    )


def leave_out(name: str) -> str:
    """Return the cure for a column that is known only once the outcome is."""
    return (
        "If it is not known at the time of a prediction, the scores would be too high: set "
        f"data.drop-columns = [{as_toml(name)}]."
    )


def tells_classes(column: Array, classes: Array, is_ordered: bool) -> Remark | None:
    """Say how surely a column tells the classes, which are numbered from 0. A gap is NaN."""
    counts = np.bincount(classes)
    missed = len(classes) - counts.max()
    if missed < _FEWEST:
        return None
    values, places = np.unique(column, return_inverse=True)
    is_measured = is_ordered and len(values) > _FEW_VALUES
    if _gaps_tell_a_class(np.isnan(column), classes):
        return SURELY if missed >= _SURE_BY_CODES else PERHAPS
    # Where rows are copied or nearly so, each value of a measurement has one label.
    may_be_codes = len(values) <= _MOST_CODES and not np.nansum(values % 1)
    errors = _errors(places, classes) if may_be_codes or not is_measured else len(classes)
    if is_measured:
        errors = min(errors, _errors(_cut_by_classes(column, classes), classes))
    if errors > _GIVEN_AWAY * missed:
        return None
    return (
        SURELY if missed >= (_SURE_BY_MEASUREMENT if is_measured else _SURE_BY_CODES) else PERHAPS
    )


def tells_measurement(column: Array, target: Array, is_ordered: bool) -> Remark | None:
    """Say whether a column is the target in another form, or cut into ranges. A gap is NaN."""
    known = ~np.isnan(column)
    levels, classes = np.unique(target, return_inverse=True)
    if len(levels) <= _FEW_VALUES:
        return tells_classes(column, classes, is_ordered) if len(levels) else None
    values, places = np.unique(column, return_inverse=True)
    if is_ordered and len(values) > _FEW_VALUES and known.sum() >= 2 * _FEWEST:
        ranks = [ranks_of(numbers[known]) for numbers in (column, target)]
        if np.ptp(ranks[1]) and abs(np.corrcoef(ranks)[0, 1]) >= _SAME_RANKS:
            return SURELY
    for ranges in (places, known.astype(int)):
        counts = np.bincount(ranges)
        missed = len(target) - counts.max()
        is_cut = missed >= _FEWEST and len(counts) <= _FEW_VALUES
        if is_cut and not _errors(_cut_by_classes(target, ranges), ranges):
            return SURELY if missed >= _SURE_BY_CODES else PERHAPS
    return None


def _gaps_tell_a_class(is_gap: Array, classes: Array) -> bool:
    """Say whether the column is filled in for just one class, or is empty for just one."""
    counts = np.bincount(classes)
    missed = np.minimum(counts, len(classes) - counts)
    for marked in (is_gap, ~is_gap):
        hits = np.bincount(classes[marked], minlength=len(counts))
        errors = (counts - hits) + (marked.sum() - hits)
        if ((missed >= _FEWEST) & (errors <= _GIVEN_AWAY * missed)).any():
            return True
    return False


def _errors(places: Array, classes: Array) -> int:
    """Count the errors of answering with the commonest class of each place."""
    if 4 * (places.max() + 1) > len(classes):  # so many places could tell anything
        return len(classes)
    stride = classes.max() + 1
    cells, held = np.unique(places * stride + classes, return_counts=True)
    best = np.zeros(places.max() + 1, np.int64)
    np.maximum.at(best, cells // stride, held)
    return int(len(classes) - best.sum())


def _cut_by_classes(column: Array, classes: Array) -> Array:
    """Give each class a stretch of the values, in the order of their medians, and the gaps one."""
    known = ~np.isnan(column)
    held, sizes = np.unique(classes[known], return_counts=True)
    medians = [np.median(column[known & (classes == label)]) for label in held]
    cuts = np.sort(column[known])[np.cumsum(sizes[np.argsort(medians)]) - 1]
    places: Array = np.searchsorted(cuts, column)  # NaN sorts last
    return places


def ranks_of(numbers: Array) -> Array:
    """Return each number's rank from 1, with the mean rank for a tie."""
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks
