"""Feature statistics under a robust rule, such as the median. Claimed sizes count for nothing.

A class is judged among the clients that hold it. A rule over all clients would erase a rare one.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.strategies.aggregation.coordinate_wise import CoordinateWise
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Answers

Rule = Callable[[Array], Array]  # from (clients, entries) to (entries,)


def robust_rule(parts: Iterable[Part]) -> Rule | None:
    """Return the rule of the method that combines updates entry by entry, if there is one."""
    for reducer in filter(None, (part.make_reducer(None) for part in parts)):
        reducer.close()
        if isinstance(reducer, CoordinateWise):
            return reducer.rule
    return None


def robust_totals(answers: Answers, shapes: Shapes, rule: Rule, moments: str) -> Arrays:
    """Return the statistics of features that have the typical client's means and spread."""
    counts, sums = (
        np.stack(list(answers.deltas(name))).reshape(-1, *shapes[name])
        for name in ("counts", "sums")
    )
    totals = {name: np.zeros(shape) for name, shape in shapes.items()}
    means = np.zeros(shapes["sums"])
    present = np.flatnonzero(counts.any(0))
    for label in present:
        holders = counts[:, label] > 0
        sizes = counts[holders, label, None]
        means[label] = rule(sums[holders, label] / sizes)
        totals["counts"][label] = np.rint(len(sizes) * rule(sizes)[0])
    totals["sums"] = totals["counts"][:, None] * means

    size = shapes["squares"][-1]
    diagonal = moments == "diagonal"
    width = means.shape[1]
    rows, columns = (np.arange(width),) * 2 if diagonal else np.triu_indices(width)

    def products(first: Array, second: Array) -> Array:
        both = np.einsum("cd,ce->de", first, second)
        return np.asarray((both[rows, columns] + both[columns, rows]) / 2)

    label_sets = list(present[:, None])  # the classes that share each matrix of second moments
    if moments == "pooled" and label_sets:
        label_sets = [present]
    for labels in label_sets:
        start = 0 if moments == "pooled" else labels[0] * size
        centre = means[labels]
        spreads = [  # around the typical means, so that the differences between clients count too
            (squares - products(2 * first - sizes[:, None] * centre, centre)) / sizes.sum()
            for sizes, first, squares in zip(
                counts[:, labels],
                sums[:, labels],
                answers.deltas("squares", start, start + size),
                strict=True,
            )
            if sizes.any()
        ]
        spread = rule(np.stack(spreads))
        spread = spread.clip(0) if diagonal else _nearest_covariance(spread, width)
        squares = totals["counts"][labels].sum() * spread + products(totals["sums"][labels], centre)
        totals["squares"].reshape(-1)[start : start + size] = squares
    return totals


def _nearest_covariance(upper: Array, width: int) -> Array:
    """Return the triangle without the negative variances that mixed entries may give it."""
    matrix = np.zeros((width, width))
    triangle = np.triu_indices(width)
    matrix[triangle] = upper
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrix), UPLO="U")
    return np.asarray(((vectors * values.clamp(min=0)) @ vectors.T).numpy()[triangle])
