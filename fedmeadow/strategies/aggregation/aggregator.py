"""The server's side of one round: check each reply, add it up, and move the model."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from fedmeadow.common.arrays import (
    Array,
    Arrays,
    check_arrays,
    nest,
    shapes_of,
    unnest,
    without,
)
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.aggregation.mean import MoveSum
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.contract.part import (
    Part,
    Slot,
    SubModelPolicy,
    in_order,
    overrides,
    policy_of,
    shared_arrays,
    weighted_sum,
)
from fedmeadow.strategies.contract.sub_model import SubModel, among_holders
from fedmeadow.strategies.contract.views import Round, Update

_DEFAULTS = Part()


def can_fold(parts: Sequence[Part]) -> bool:
    """Whether the server needs only the replies' sum, weighted by examples. Nodes can form that."""
    hooks = ("weight", "check", "expects", "withholds")
    return not policy_of(parts) and not any(
        part.needs_cohort or part.reads_models or any(overrides(part, hook) for hook in hooks)
        for part in parts
    )


class Aggregation:
    """Memory follows the model, not the cohort, and reply order does not change the result.

    Replies are summed as they arrive. If a part needs them all, they wait on disk instead.
    A client that was dealt a share counts as not having moved the rest, and has no say on it.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        model: Arrays,
        spill_folder: Path | None = None,
        sub_models: Mapping[str, SubModel] | None = None,
        ours: bool = False,
    ) -> None:
        self._parts, self._model = parts, model
        self._dealer, self._sub_models = policy_of(parts), dict(sub_models or {})
        shared = shared_arrays(parts, model)
        self._expected = shapes_of(shared)
        self._expected_extras = {
            f"{part.name}/{name}": shape
            for part in parts
            for name, shape in part.expects(model).items()
        }
        self._moves = MoveSum(shared, ours)
        self._floats = self._moves.floats
        self._streaming = not any(part.needs_cohort for part in parts)
        self._sent: dict[Part, dict[str, Arrays]] = {p: {} for p in parts if p.reads_models}
        spilling = self._sent or not self._streaming
        self._spill = Spill(self._floats, spill_folder) if spilling else None
        self._extras = ExactSum()
        self._updates: list[Update] = []
        self.logs: dict[str, dict[str, Any]] = {}  # by part, once there is a result

    def add(self, update: Update, arrays: Arrays, extras: Arrays) -> None:
        """Take one reply, or raise ValueError and leave no trace of it."""
        if self._dealer:
            arrays, extras = self._widen(self._dealer, update.name, arrays, extras)
        else:
            check_arrays(extras, self._expected_extras)
        for part in self._parts:
            part.check(update)
        weight = self._weigher.weight(update)
        self._moves.check(arrays, max(weight, update.samples))
        self._extras.add(extras)

        self._updates.append(update)
        for part, sent in self._sent.items():
            sent[update.name] = unnest(f"{part.name}/", extras)
        if self._spill:
            self._spill.add(update.name, arrays)
        if self._streaming:
            self._moves.add(arrays, weight, update.samples)
        else:
            self._moves.count(arrays)

    def add_folded(self, update: Update, partial_sum: Arrays) -> None:
        """A reply whose model its node has added up. One reply of each pack brings the sum."""
        if partial_sum:
            self._moves.merge(partial_sum)
        self._updates.append(update)

    def result(self, number: int, population: int) -> Arrays:
        totals, updates = self._extras.total(), sorted(self._updates, key=attrgetter("name"))

        @cache
        def round_of(part: Part) -> Round:
            own, sent = unnest(f"{part.name}/", totals), self._sent.get(part, {})
            return Round(number, population, updates, own, {}, self._sub_models, self._spill, sent)

        if self._spill and not self._streaming:
            weights = samples = self._weigher.coefficients(
                self._spill, round_of(self._weigher)
            ).tolist()
            move, statistics = self._combine(self._spill, np.array(weights), round_of)
        else:
            weights, samples = (
                [self._weigher.weight(u) for u in updates],
                [u.samples for u in updates],
            )
            move, statistics = self._moves.means(math.fsum(weights), sum(samples))
        if self._dealer:
            sub_models = [self._sub_models[update.name] for update in updates]
            move = among_holders(move, sub_models, weights)
            statistics = among_holders(statistics, sub_models, samples)
        for part in self._parts:
            move = part.correct(move, round_of(part))
        # Statistics are only averaged: a server step could drive a variance below zero.
        move = self._filling(Slot.STEP).step(move) | statistics
        model = dict(self._model)
        for name, delta in move.items():
            model[name] = np.asarray(model[name] + delta, dtype=model[name].dtype)
        for name, counter in self._moves.counters.items():
            model[name] = np.asarray(counter, dtype=model[name].dtype)
        for part in in_order(self._parts):
            model = part.refine(model, round_of(part))
        self.logs = {part.name: log for part in self._parts if (log := round_of(part).log)}
        return model

    def close(self) -> None:
        if self._spill:
            self._spill.close()

    def _widen(
        self, policy: SubModelPolicy, client: str, arrays: Arrays, extras: Arrays
    ) -> tuple[Arrays, Arrays]:
        """A client's reply as if it held the whole model."""
        sub_model = self._sub_models[client]
        check_arrays(arrays, shared_arrays(self._parts, sub_model.shapes))
        for part in self._parts:
            own = f"{part.name}/"
            widened = part.widen(unnest(own, extras), sub_model, self._model)
            extras = without((own,), extras) | nest(own, widened)
        check_arrays(extras, self._expected_extras)
        sub_model = self._sub_models[client] = policy.held(
            sub_model, unnest(f"{policy.name}/", extras)
        )
        return shared_arrays(self._parts, sub_model.fill(self._model, arrays)), extras

    def _combine(
        self, spill: Spill, coefficients: Array, round_of: Callable[[Part], Round]
    ) -> tuple[Arrays, Arrays]:
        combiner = self._filling(Slot.COMBINE)
        move = combiner.combine(spill, coefficients, round_of(combiner))
        sub_models = coefficients / coefficients.sum()
        statistics = {
            k: weighted_sum(spill.deltas(k), sub_models) for k in self._floats if k not in move
        }

        def shaped(flat: Arrays) -> Arrays:
            return {name: array.reshape(self._expected[name]) for name, array in flat.items()}

        return shaped(move), shaped(statistics)

    @property
    def _weigher(self) -> Part:
        opinions = (part for part in self._parts if overrides(part, "weight"))
        return self._filling(Slot.WEIGHTS, next(opinions, _DEFAULTS))

    def _filling(self, slot: Slot, otherwise: Part = _DEFAULTS) -> Part:
        return next((part for part in self._parts if slot in part.slots), otherwise)


def gather_payloads(parts: Sequence[Part], sub_model: SubModel | None) -> Arrays:
    payloads: Arrays = {}
    for part in parts:
        own = part.payload()
        payloads |= nest(f"{part.name}/", part.narrow(own, sub_model) if sub_model else own)
    return payloads
