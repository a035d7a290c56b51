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
from fedmeadow.common.protocol.contribution import TOGETHER, Contribution, Delta, moved
from fedmeadow.common.protocol.messages import PartialSum
from fedmeadow.common.text import some
from fedmeadow.strategies.aggregation.checks import (
    UPDATES_LOG,
    DeltaCheck,
    bounded,
    check_training_metrics,
    describe_updates,
)
from fedmeadow.strategies.aggregation.mean import ByCohort, Mean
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
    """Say whether the server needs only the deltas' sum, weighted by examples."""
    hooks = ("weight", "check", "expects", "make_reducer", "keeps_local")
    return not policy_of(parts) and not any(
        part.needs_cohort
        or part.declares.reads_models
        or part.declares.withholds
        or Slot.ENCODING in part.slots
        or any(overrides(part, hook) for hook in hooks)
        for part in parts
    )


def weigher_of(parts: Sequence[Part]) -> Part:
    """Return the part that sets the weights: that with the slot, or the first with a say."""
    opinions = (part for part in parts if overrides(part, "weight"))
    return next((part for part in parts if Slot.WEIGHTS in part.slots), next(opinions, _DEFAULTS))


def update_of(contribution: Contribution) -> Update:
    """Return what methods see of a contribution."""
    return Update(contribution.client, contribution.samples, contribution.metrics)


class Aggregation:
    """One round's way from the contributions to the next global model.

    Args:
        parts: The methods at work.
        model: The global model that the clients were sent.
        number: That of the round.
        population: All clients, whether or not they take part.
        layout: The role of each array. For other people's clients it is guessed from their names.
        sub_models: By client. One counts as not having moved the rest, and has no say on that.
        scratch: Where updates spill, or None for the system's temporary folder.
        bound: The longest update, or 0 for any.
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
        self.layout = Layout.guess(model) if layout is None else layout
        expected = self.layout.unfrozen(shared_arrays(parts, model))
        self.shapes = shapes_of(expected)
        self.statistics_shapes = {
            f"{part.name}/{name}": shape
            for part in parts
            for name, shape in part.expects(model).items()
        }
        self.check_delta = DeltaCheck(expected, self.layout, knows_roles=layout is not None)
        self._policy = policy_of(parts)
        self._weigher = weigher_of(parts)
        self._bound = bound
        self._norms: dict[str, float] = {}
        self._sent: dict[Part, dict[str, Arrays]] = {
            part: {} for part in parts if part.declares.reads_models
        }
        spills = self._sent or any(part.needs_cohort for part in parts)
        self._spill = Spill(expected, self.layout, scratch) if spills else None
        self._reducer = self._choose_reducer(scratch)
        self._updates: list[Update] = []
        self._views: dict[Part, Round] = {}
        self._in_sums: set[str] = set()  # the clients that the partial sums cover
        self._summed: Summed | None = None

    def add(self, contribution: Contribution, partial_sum: PartialSum | None = None) -> None:
        """Take one contribution, or raise ValueError and leave no trace of it.

        With a `partial_sum`, its delta was checked, weighed and added to that before it arrived: by
        its node, or in a secure sum, whose one contribution is that of all clients `TOGETHER`.
        """
        if partial_sum is None:
            self._add_delta(contribution)
        else:
            assert isinstance(self._reducer, Mean)
            check_arrays(contribution.statistics, self.statistics_shapes)
            if contribution.client not in self._in_sums:
                self._reducer.merge(partial_sum.read())
                self._in_sums.update(partial_sum.clients)
            self._reducer.add(contribution)
        if contribution.client == TOGETHER:
            self._updates = list(map(HiddenUpdate, self._in_sums))
            self._summed = Summed(contribution.samples, contribution.weight, contribution.metrics)
        else:
            self._updates.append(update_of(contribution))

    def result(
        self, add_noise: Callable[[int, Arrays, int], Arrays] | None = None
    ) -> tuple[Arrays, Logs]:
        """Return the next global model, and what each part said of the round.

        `add_noise` gets the round's number, the mean and its clients, before any method sees it.
        """
        refused = sorted(self._in_sums - {update.name for update in self._updates})
        if refused:
            raise RunError(f"A node's sum includes {some(refused)}, whose reply was refused.")
        self._updates.sort(key=attrgetter("name"))
        reduction = self._reduce()
        views = {part: self._view(part, reduction.statistics) for part in self._parts}
        delta = self.layout.select(reduction.delta, Role.TRAINABLE)
        if add_noise:
            delta = add_noise(self._number, delta, len(self._updates))
        for part, view in views.items():
            delta = part.correct(delta, view)
        # Only trainable arrays take the server's step, which could drive a variance below zero.
        buffers = self.layout.select(reduction.delta, Role.STATISTIC, Role.COUNTER)
        delta = self._holder_of(Slot.STEP).step(delta) | buffers
        model = self._model | moved(self._model, delta)
        for part in in_order(self._parts):
            model = part.refine(model, views[part])
        logs = {part.name: view.log for part, view in views.items()}
        logs[UPDATES_LOG] = describe_updates(reduction.distances, self._norms, self._bound)
        return model, {name: log for name, log in logs.items() if log}

    def close(self) -> None:
        """Delete what was spilled to disk."""
        self._reducer.close()
        if self._spill:
            self._spill.close()

    def _add_delta(self, contribution: Contribution) -> None:
        if self.check_delta.knows_roles:
            check_training_metrics(contribution.metrics)
        if self._policy:
            contribution = self._widened(self._policy, contribution)
        check_arrays(contribution.statistics, self.statistics_shapes)
        update = update_of(contribution)
        for part in self._parts:
            part.check(update)
        contribution = replace(contribution, weight=self._weigher.weight(update))
        self.check_delta(contribution.delta, max(contribution.weight, contribution.samples))
        norms = {}
        if self._bound:
            contribution, norms[update.name] = bounded(contribution, self._bound)
        self._reducer.add(contribution)

        self._norms |= norms
        for part, sent in self._sent.items():
            sent[update.name] = unnest(f"{part.name}/", contribution.statistics)
        if self._spill:
            self._spill.add(update.name, contribution.delta.trained)

    def _choose_reducer(self, scratch: Path | None) -> Reducer:
        combiner = self._holder_of(Slot.COMBINE)
        reducer = combiner.make_reducer(scratch)
        if reducer is not None:
            return reducer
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
            self._views[part] = Round(
                self._number,
                self._population,
                self._updates,
                unnest(f"{part.name}/", totals),
                sub_models=self._sub_models,
                cohort=self._spill,
                sent=self._sent.get(part, {}),
                summed=self._summed,
            )
        return self._views[part]

    def _widened(self, policy: SubModelPolicy, contribution: Contribution) -> Contribution:
        """Return the contribution as if the client held the whole model."""
        delta = contribution.delta
        statistics = contribution.statistics
        sub_model = self._sub_models[contribution.client]
        expected = delta.layout.unfrozen(shared_arrays(self._parts, sub_model.shapes))
        check_arrays(delta.trained, expected)
        for part in self._parts:
            prefix = f"{part.name}/"
            widened = unnest(prefix, statistics)
            if isinstance(part, FitsSubModels):
                widened = part.widen(widened, sub_model, self._model)
            statistics = without((prefix,), statistics) | nest(prefix, widened)
        check_arrays(statistics, self.statistics_shapes)
        held = policy.held(sub_model, unnest(f"{policy.name}/", statistics))
        self._sub_models[contribution.client] = held
        filled = held.fill(self._model, delta.trained)
        whole = Delta({name: filled[name] for name in self.shapes}, self._model, self.layout)
        return replace(contribution, delta=whole, statistics=statistics)

    def _holder_of(self, slot: Slot) -> Part:
        return next((part for part in self._parts if slot in part.slots), _DEFAULTS)
