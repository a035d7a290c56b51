"""The scores that a client reports when it has got the released model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, check_arrays, unnest
from fedmeadow.common.tasks.statistics.assessment import Assessment, describe_gain
from fedmeadow.common.tasks.statistics.counts import check_counts, count_shapes
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.common.tasks.statistics.histograms import even_edges

GLOBAL, PERSONAL, ALONE = MODELS = ("global", "personal", "alone")
GAIN = "gain/"  # of the global and of the personal model, over the one that was trained alone
CONFUSION = "confusion/"  # of the personal model, by split
POOLED = "pooled/"  # the personal model's counts in even bins, which the server adds up


def read_site_scores(
    arrays: Arrays,
    classes: Sequence[str],
    decision: Decision,
    announced: Mapping[str, Mapping[int, int]] | None,
) -> dict[str, Any]:
    """As plain JSON. Raises ValueError unless they can be of the `announced` examples by split."""
    tested = None
    cells_each = 1 + decision.multi_label
    if announced:
        present = range(cells_each - 1, cells_each * len(classes), cells_each)
        tested = np.array([announced["test"].get(cell, 0) for cell in present])
    scores: dict[str, Any] = {
        model: Assessment.from_arrays(own, tested, len(classes)).describe(
            classes, decision.positive
        )
        for model in MODELS
        if (own := unnest(f"{model}/", arrays))
    }
    for model in (GLOBAL, PERSONAL):
        if GAIN + model in arrays:
            scores[model]["gain"] = describe_gain(arrays[GAIN + model])
    confusion = {split: arrays[CONFUSION + split] for split in ("test", "validation")}
    for split, cells in confusion.items():
        _check_cells(cells, cells_each * len(classes), announced[split] if announced else None)
    scores["confusion"] = {split: cells.tolist() for split, cells in confusion.items()}
    pooled = unnest(POOLED, arrays)
    if pooled:
        _check_pooled(pooled, len(classes), cells_each, confusion["test"])
    scores["pooled"] = {name: counts.tolist() for name, counts in pooled.items()}
    return scores


def _check_pooled(counts: Arrays, classes: int, cells_each: int, confusion: Array) -> None:
    check_arrays(counts, count_shapes(even_edges(classes)))
    if any((array < 0).any() for array in counts.values()):
        raise ValueError("it reports a negative count")
    check_counts(counts, np.bincount(confusion[:, 0], confusion[:, 2], cells_each * classes))


def _check_cells(cells: Array, classes: int, announced: Mapping[int, int] | None) -> None:
    if cells.dtype.kind != "i" or cells.shape[1:] != (3,):
        raise ValueError("its confusion counts are malformed")
    true: Counter[int] = Counter()
    for label, said, count in cells.tolist():
        if not (0 <= label < classes and 0 <= said < classes and count > 0):
            raise ValueError("its confusion counts are impossible")
        true[label] += count
    if announced is not None and true != announced:
        raise ValueError("its confusion counts are not of the examples that it announced")
