"""Whether a column alone tells the label."""

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells import ENOUGH_ROWS
from fedmeadow.common.modalities.rows.values import Values
from fedmeadow.common.modalities.tables.spec import ColumnSummary

_SAMPLE = 5_000  # rows on which a column is tried against the labels
_GIVEN_AWAY = 0.02  # of the errors that the commonest class would make


def with_give_away(
    blank: ColumnSummary, values: Values, heading: str, rows: Array, groupings: list[Array]
) -> ColumnSummary:
    """Add a remark if the column tells the labels. `groupings` class the training `rows`."""
    if blank.holds not in ("numbers", "yes-no", "categories"):
        return blank
    is_ordered = blank.holds != "categories"
    by_row = values.numbers(heading) if is_ordered else values.cells(heading).categories[1]
    if not any(_gives_away(by_row[rows], labels, is_ordered) for labels in groupings):
        return blank
    return blank.model_copy(update={"remarks": (*blank.remarks, "gives the label away")})


def _gives_away(column: Array, labels: Array, ordered: bool) -> bool:
    """Whether this column alone tells the labels, by its value or by a threshold for each."""
    step = len(labels) // _SAMPLE + 1
    column = column[::step]
    labels = labels[::step].astype(np.int64)
    counts = np.bincount(labels, minlength=1)
    missed = len(labels) - counts.max()
    if missed < ENOUGH_ROWS / 2:
        return False
    values, places = np.unique(column, return_inverse=True)
    if ordered and 4 * len(values) > len(labels):
        places = _cut_by_classes(column, labels)
    cells, held = np.unique(places * len(counts) + labels, return_counts=True)
    best = np.zeros(places.max() + 1, np.int64)
    np.maximum.at(best, cells // len(counts), held)
    return bool(4 * len(best) <= len(labels) and len(labels) - best.sum() <= _GIVEN_AWAY * missed)


def _cut_by_classes(column: Array, labels: Array) -> Array:
    """A stretch of the values for each class, in the order of their medians; and one for gaps."""
    known = ~np.isnan(column)
    classes, sizes = np.unique(labels[known], return_counts=True)
    medians = [np.median(column[known & (labels == label)]) for label in classes]
    cuts = np.sort(column[known])[np.cumsum(sizes[np.argsort(medians)]) - 1]
    places: Array = np.searchsorted(cuts, column)  # NaN sorts last
    return places
