"""Weighted means of the updates: as they arrive, or with weights that depend on them all."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Role, nest, unnest
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.contract.part import Part, weighted_sum
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Reducer, Reduction, Round

COUNTERS = "counters/"


class Mean(Reducer):
    """Trainable arrays are weighted by `weight` and statistics by examples, whatever the method.

    Counters take the maximum. Its memory follows the model, not the cohort.
    """

    def __init__(self, layout: Layout, sub_models: Mapping[str, SubModel] | None = None) -> None:
        self._layout = layout
        self._sub_models = sub_models or {}
        self._deltas = ExactSum()
        self._statistics = ExactSum()
        self._counters: Arrays = {}
        self._weights: dict[str, float] = {}
        self._samples: dict[str, float] = {}

    def add(self, contribution: Contribution) -> None:
        self._statistics.add(contribution.statistics)  # first, since it may refuse them
        delta = contribution.delta
        weight = contribution.weight
        samples = contribution.samples
        self._weights[contribution.client] = weight
        self._samples[contribution.client] = samples
        for name, array in delta.trained.items():
            role = self._layout[name]
            if role is Role.COUNTER:
                raise_counter(self._counters, name, delta[name])
            else:
                factor = weight if role is Role.TRAINABLE else samples
                self._deltas.add_difference(name, array, delta.origin[name], factor)

    def merge(self, exported: Arrays) -> None:
        """Include a partial sum. Its weights come from contributions with empty deltas."""
        self._deltas.merge(exported)
        for name, delta in unnest(COUNTERS, exported).items():
            raise_counter(self._counters, name, delta)

    def result(self) -> Reduction:
        sums = self._deltas
        self._deltas = ExactSum()  # so that the words are freed on return
        delta = dict(self._counters)
        for role, weights in ((Role.TRAINABLE, self._weights), (Role.STATISTIC, self._samples)):
            whole = math.fsum(weights.values())
            names = (name for name in sums.names if self._layout.get(name) is role)
            means = {name: sums.divided(name, whole) for name in names}
            delta |= among_holders(means, self._sub_models, weights)
        return Reduction(delta, self._statistics.total())


def to_words(sums: Arrays, counters: Arrays) -> Arrays:
    """Return what `Mean.merge` takes, from weighted sums of deltas and the counters' own deltas."""
    exact = ExactSum()
    exact.add({name: total for name, total in sums.items() if name not in counters})
    return exact.words() | nest(COUNTERS, counters)


def raise_counter(counters: Arrays, name: str, delta: Array) -> None:
    """Keep the largest delta of a counter."""
    counters[name] = np.asarray(np.maximum(counters.get(name, delta), delta))


def among_holders(
    delta: Arrays, sub_models: Mapping[str, SubModel], weights: Mapping[str, float]
) -> Arrays:
    """Return each entry's mean over the clients whose sub-models hold it.

    `delta` is the mean over all clients, to which the others have added 0.
    """
    if not sub_models:
        return delta
    coverage = {name: np.zeros(array.shape) for name, array in delta.items()}
    total = 0.0
    for client in sorted(weights):
        sub_models[client].cover(coverage, weights[client])
        total += weights[client]
    return {
        name: delta[name] * np.divide(total, held, out=np.zeros_like(held), where=held > 0)
        for name, held in coverage.items()
    }


class ByCohort(Reducer):
    """Reduces a whole cohort on disk: `weigher` gives `coefficients`, and `combiner` combines.

    The caller fills the spill. Statistics are averaged with the same coefficients.
    `view(part, totals)` returns a part's `Round`.
    """

    def __init__(
        self,
        spill: Spill,
        weigher: Part,
        combiner: Part,
        view: Callable[[Part, Arrays], Round],
        sub_models: Mapping[str, SubModel],
    ) -> None:
        self._spill = spill
        self._weigher = weigher
        self._combiner = combiner
        self._view = view
        self._sub_models = sub_models
        self._statistics = ExactSum()
        self._counters: Arrays = {}

    def add(self, contribution: Contribution) -> None:
        self._statistics.add(contribution.statistics)
        delta = contribution.delta
        for name in delta.layout.select(delta.trained, Role.COUNTER):
            raise_counter(self._counters, name, delta[name])

    def result(self) -> Reduction:
        spill = self._spill
        totals = self._statistics.total()
        weights = np.array(self._weigher.coefficients(spill, self._view(self._weigher, totals)))
        flat = dict(self._combiner.combine(spill, weights, self._view(self._combiner, totals)))
        for name in spill.shapes:
            if name not in flat and name not in self._counters:
                flat[name] = weighted_sum(spill.deltas(name), weights / weights.sum())
        delta = {name: array.reshape(spill.shapes[name]) for name, array in flat.items()}
        by_client = dict(zip(spill.clients, weights.tolist(), strict=True))
        return Reduction(among_holders(delta, self._sub_models, by_client) | self._counters, totals)
