"""The server's side of one round: check each contribution, reduce them, and move the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from fedmeadow.common.arrays import (
    Arrays,
    Layout,
    Role,
    check_arrays,
    nest,
    shapes_of,
    unnest,
    without,
)
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.contribution import Contribution, Delta, moved
from fedmeadow.common.protocol.messages import PartialSum
from fedmeadow.common.text import some
from fedmeadow.strategies.aggregation import outliers
from fedmeadow.strategies.aggregation.bound import bounded
from fedmeadow.strategies.aggregation.by_cohort import ByCohort
from fedmeadow.strategies.aggregation.checks import DeltaCheck, check_training_metrics
from fedmeadow.strategies.aggregation.mean import Mean
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.contract.composition import in_order, shared_arrays
from fedmeadow.strategies.contract.part import Part, Slot, overrides
from fedmeadow.strategies.contract.roles import FitsSubModels, SubModelPolicy, policy_of
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import (
    HiddenUpdate,
    Reducer,
    Reduction,
    Round,
    Summed,
    Update,
)

Logs = dict[str, dict[str, Any]]  # what each part said of a round
_DEFAULTS = Part()


def can_sum_on_node(parts: Sequence[Part]) -> bool:
    """Whether the server needs only the deltas' sum, weighted by examples."""
    hooks = ("weight", "check", "expects", "make_reducer")
    return not policy_of(parts) and not any(
        part.needs_cohort
        or part.declares.reads_models
        or part.declares.withholds
        or any(overrides(part, hook) for hook in hooks)
        for part in parts
    )


def weigher_of(parts: Sequence[Part]) -> Part:
    opinions = (part for part in parts if overrides(part, "weight"))
    return next((part for part in parts if Slot.WEIGHTS in part.slots), next(opinions, _DEFAULTS))


def update_of(contribution: Contribution) -> Update:
    return Update(contribution.client, contribution.samples, contribution.metrics)


class Aggregation:
    """A client that trains a sub-model counts as not having moved the rest, and has no say on it.

    Without a `layout` the clients are other people's, and it is guessed from the arrays' names.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        model: Arrays,
        number: int = 1,
        population: int = 1,
        *,
        layout: Layout | None = None,
        sub_models: Mapping[str, SubModel] | None = None,
        scratch: Path | None = None,
        bound: float = 0.0,
    ) -> None:
        self._parts = parts
        self._model = model
        self._sub_models = dict(sub_models or {})
        self._number = number
        self._population = population
        self._ours = layout is not None
        self.layout = Layout.guess(model) if layout is None else layout
        expected = self.layout.unfrozen(shared_arrays(parts, model))
        self.shapes = shapes_of(expected)
        self.statistics_shapes = {
            f"{part.name}/{name}": shape
            for part in parts
            for name, shape in part.expects(model).items()
        }
        self._check = DeltaCheck(expected, self.layout, self._ours)
        self._policy = policy_of(parts)
        self._weigher = weigher_of(parts)
        self._bound = bound
        self._norms: dict[str, float] = {}
        self._sent: dict[Part, dict[str, Arrays]] = {
            p: {} for p in parts if p.declares.reads_models
        }
        spills = self._sent or any(part.needs_cohort for part in parts)
        self._spill = Spill(expected, self.layout, scratch) if spills else None
        self._reducer = self._choose_reducer(scratch)
        self._updates: list[Update] = []
        self._views: dict[Part, Round] = {}
        self._in_sums: set[str] = set()  # the clients that the nodes' sums cover
        self._summed: set[str] = set()  # those of them whose replies were taken
        self._secure: tuple[Reduction, Summed] | None = None

    def add(self, contribution: Contribution) -> None:
        """Take one contribution, or raise ValueError and leave no trace of it."""
        if self._ours:
            check_training_metrics(contribution.metrics)
        if self._policy:
            contribution = self._widened(self._policy, contribution)
        check_arrays(contribution.statistics, self.statistics_shapes)
        update = update_of(contribution)
        for part in self._parts:
            part.check(update)
        contribution = replace(contribution, weight=self._weigher.weight(update))
        self._check(contribution)
        if self._bound:
            contribution, norm = bounded(contribution, self._bound)
        self._reducer.add(contribution)

        self._norms |= {update.name: norm} if self._bound else {}
        self._updates.append(update)
        for part, sent in self._sent.items():
            sent[update.name] = unnest(f"{part.name}/", contribution.statistics)
        if self._spill:
            self._spill.add(update.name, contribution.delta.trained)

    def add_summed(self, contribution: Contribution, partial_sum: PartialSum) -> None:
        """A contribution whose delta its node has checked, and added to `partial_sum`."""
        assert isinstance(self._reducer, Mean)
        check_arrays(contribution.statistics, self.statistics_shapes)
        if contribution.client not in self._in_sums:
            self._reducer.merge(partial_sum.read())
            self._in_sums.update(partial_sum.clients)
        self._reducer.add(contribution)
        self._summed.add(contribution.client)
        self._updates.append(update_of(contribution))

    def take_secure_sum(self, clients: Sequence[str], mean: Reduction, summed: Summed) -> None:
        """In place of any `add`. Raises ValueError for a mean that honest clients cannot have."""
        delta = Delta(moved(self._model, mean.delta), self._model, self.layout)
        self._check(Contribution("", delta, 1, 1))
        self._updates = list(map(HiddenUpdate, clients))
        self._secure = (mean, summed)

    def result(
        self, blur: Callable[[int, Arrays, int], Arrays] | None = None
    ) -> tuple[Arrays, Logs]:
        """The next global model. `blur` adds noise to the mean, before any method sees that."""
        refused = sorted(self._in_sums - self._summed)
        if refused:
            raise RunError(f"A node's sum includes {some(refused)}, whose reply was refused.")
        self._updates.sort(key=attrgetter("name"))
        reduction = self._secure[0] if self._secure else self._reduce()
        views = {part: self._view(part, reduction.statistics) for part in self._parts}
        delta = self.layout.select(reduction.delta, Role.TRAINABLE)
        if blur:
            delta = blur(self._number, delta, len(self._updates))
        for part, view in views.items():
            delta = part.correct(delta, view)
        # Only trainable arrays take the server's step, which could drive a variance below zero.
        buffers = self.layout.select(reduction.delta, Role.STATISTIC, Role.COUNTER)
        delta = self._holder_of(Slot.STEP).step(delta) | buffers
        model = self._model | moved(self._model, delta)
        for part in in_order(self._parts):
            model = part.refine(model, views[part])
        logs = {part.name: view.log for part, view in views.items()}
        logs[outliers.LOG] = outliers.describe_updates(
            reduction.distances, self._norms, self._bound
        )
        return model, {name: log for name, log in logs.items() if log}

    def close(self) -> None:
        self._reducer.close()
        if self._spill:
            self._spill.close()

    def _choose_reducer(self, scratch: Path | None) -> Reducer:
        combiner = self._holder_of(Slot.COMBINE)
        own = combiner.make_reducer(scratch)
        if own is not None:
            return own
        if self._spill and any(part.needs_cohort for part in self._parts):
            return ByCohort(self._spill, self._weigher, combiner, self._view, self._sub_models)
        return Mean(self.layout, self._sub_models)

    def _reduce(self) -> Reduction:
        """An array that a reducer forgot would stay as it was, with no sign of it."""
        reduction = self._reducer.result()
        pairs = (reduction.delta, self.shapes), (reduction.statistics, self.statistics_shapes)
        for arrays, shapes in pairs:
            odd = sorted(shapes_of(arrays).items() ^ shapes.items())
            if odd:
                raise RunError(
                    f"The reducer {type(self._reducer).__name__} must return every array of a "
                    f"contribution in its shape, and no other. It fails on '{odd[0][0]}'."
                )
        return reduction

    def _view(self, part: Part, totals: Arrays) -> Round:
        if part not in self._views:
            own = unnest(f"{part.name}/", totals)
            sent = self._sent.get(part, {})
            fixed = self._number, self._population, self._updates
            summed = self._secure[1] if self._secure else None
            self._views[part] = Round(*fixed, own, {}, self._sub_models, self._spill, sent, summed)
        return self._views[part]

    def _widened(self, policy: SubModelPolicy, contribution: Contribution) -> Contribution:
        """As if the client held the whole model."""
        delta = contribution.delta
        statistics = contribution.statistics
        sub_model = self._sub_models[contribution.client]
        expected = delta.layout.unfrozen(shared_arrays(self._parts, sub_model.shapes))
        check_arrays(delta.trained, expected)
        for part in self._parts:
            own = f"{part.name}/"
            widened = unnest(own, statistics)
            if isinstance(part, FitsSubModels):
                widened = part.widen(widened, sub_model, self._model)
            statistics = without((own,), statistics) | nest(own, widened)
        check_arrays(statistics, self.statistics_shapes)
        held = policy.held(sub_model, unnest(f"{policy.name}/", statistics))
        self._sub_models[contribution.client] = held
        filled = held.fill(self._model, delta.trained)
        whole = Delta({name: filled[name] for name in self.shapes}, self._model, self.layout)
        return replace(contribution, delta=whole, statistics=statistics)

    def _holder_of(self, slot: Slot) -> Part:
        return next((part for part in self._parts if slot in part.slots), _DEFAULTS)
