"""A client's tests of its columns against its labels. Only their verdicts leave it."""

from collections.abc import Iterator

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.tables.checks.follow_up import FOLLOW_UP, looks_like_follow_up
from fedmeadow.common.modalities.tables.checks.give_away import tells_classes, tells_measurement
from fedmeadow.common.modalities.tables.spec import ColumnSummary
from fedmeadow.common.names.column_kinds import Remark
from fedmeadow.common.tasks.targets import Targets

_MOST_ROWS = 20_000  # that are tested, for all findings together
_FEWEST_ROWS = 5_000  # that are tested for each, if there are as many


class LabelTests:
    """Tests columns on some `rows` of a table, which have these `targets` and `groups`.

    It takes one row of each group, since any trait of a patient tells the label of their others.
    """

    def __init__(
        self, values: Values, rows: Array, targets: Targets, groups: Array, label_heading: str
    ) -> None:
        groupings = targets.groupings() if len(rows) else []
        most = max(_MOST_ROWS // max(len(groupings), 1), _FEWEST_ROWS)
        shuffled = np.random.default_rng(0).permutation(len(rows))
        firsts = np.sort(np.unique(groups[shuffled], return_index=True)[1])
        sample = shuffled[firsts[:most]]
        self._values = values
        self._rows = rows[sample]
        self._groupings = [np.unique(of[sample], return_inverse=True)[1] for of in groupings]
        self._measurements = targets.values[sample] if is_measurement(targets) else None
        self._label_heading = label_heading
        self._found: dict[str, set[Remark]] = {}

    def remarks(self, heading: str, blank: ColumnSummary) -> set[Remark]:
        """Return what the rows show of a column, unless the settings say that it may be used."""
        is_feature = blank.holds in ("numbers", "yes-no", "categories")
        if not is_feature or self._values.stated(heading).known_beforehand:
            return set()
        if heading not in self._found:
            self._found[heading] = {remark for remark in self._verdicts(heading, blank) if remark}
        return self._found[heading]

    def _verdicts(self, heading: str, blank: ColumnSummary) -> Iterator[Remark | None]:
        is_ordered = blank.holds != "categories"
        if is_ordered:
            column = self._values.numbers(heading)[self._rows]
        else:
            places = self._values.cells(heading).categories[1][self._rows]
            column = np.where(places < 0, np.nan, places)
        for classes in self._groupings:
            yield tells_classes(column, classes, is_ordered)
            if is_ordered and looks_like_follow_up(heading, self._label_heading, column, classes):
                yield FOLLOW_UP
        if self._measurements is not None:
            yield tells_measurement(column, self._measurements, is_ordered)


def is_measurement(targets: Targets) -> bool:
    """Say whether each example's target is one number on a scale."""
    return not targets.has_classes and targets.values.ndim == 1
