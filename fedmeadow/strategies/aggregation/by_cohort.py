"""The reducer of methods whose weights, or whose combination, depend on all updates at once."""

from collections.abc import Callable, Mapping

import numpy as np

from fedmeadow.common.arrays import Arrays, Role
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.aggregation.mean import among_holders, raise_counter
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.contract.part import Part, weighted_sum
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Reducer, Reduction, Round


class ByCohort(Reducer):
    """It asks `weigher` for its `coefficients`, and `combiner` to `combine` the `spill`.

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
