"""The server's side of one round: check each reply, add it up, and move the model."""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from fedmeadow.common.arrays import (
    Arrays,
    check_arrays,
    is_counter,
    is_parameter,
    nest,
    shapes_of,
    unnest,
)
from fedmeadow.common.sums import ExactSum, check_summable
from fedmeadow.strategies.part import Part, Round, Slot, Update, shared_arrays


class WeightedMean:
    def __init__(self) -> None:
        self._sum = ExactSum()
        self._weights: list[float] = []

    def add(self, terms: Arrays, weight: float) -> None:
        self._sum.add(terms, weight)
        self._weights.append(weight)

    def result(self) -> Arrays:
        total = math.fsum(self._weights)
        return {name: np.asarray(term / total) for name, term in self._sum.total().items()}


class Aggregation:
    """Memory follows the model, not the cohort, and reply order does not change the result."""

    def __init__(self, parts: Sequence[Part], model: Arrays) -> None:
        self._parts, self._model = parts, model
        self._weigher = next((part for part in parts if Slot.WEIGHTS in part.slots), Part())
        self._expected = shapes_of(shared_arrays(parts, model))
        self._expected_extras = {
            f"{part.name}/{name}": shape
            for part in parts
            for name, shape in part.expects(model).items()
        }
        self._parameters, self._statistics = WeightedMean(), WeightedMean()
        self._counters: Arrays = {}
        self._extras = ExactSum()
        self._updates: list[Update] = []

    def add(self, update: Update, arrays: Arrays, extras: Arrays) -> None:
        """Take one reply, or raise ValueError and leave no trace of it."""
        check_arrays(arrays, self._expected)
        check_arrays(extras, self._expected_extras)
        delta = {
            key: np.asarray(np.subtract(array, self._model[key], dtype=np.float64))
            for key, array in arrays.items()
            if not is_counter(self._model[key])
        }
        samples, weight = update.samples, self._weigher.weight(update)
        check_summable(delta, max(weight, samples))
        self._extras.add(extras)

        self._updates.append(update)
        parameters = {key: d for key, d in delta.items() if is_parameter(key, d)}
        self._parameters.add(parameters, weight)
        self._statistics.add({k: d for k, d in delta.items() if k not in parameters}, samples)
        for key in arrays.keys() - delta.keys():
            self._counters[key] = np.maximum(self._counters.get(key, arrays[key]), arrays[key])

    def result(self, number: int, population: int) -> Arrays:
        totals, updates = self._extras.total(), sorted(self._updates, key=attrgetter("name"))
        rounds = [
            (part, Round(number, population, updates, unnest(f"{part.name}/", totals)))
            for part in self._parts
        ]
        move = self._parameters.result()
        for part, round_ in rounds:
            move = part.correct(move, round_)
        for part in self._parts:
            move = part.step(move)
        # Statistics take the plain mean: a server step could drive a variance below zero.
        move = move | self._statistics.result()
        changed = {key: self._model[key] + delta for key, delta in move.items()} | self._counters
        model = {
            key: np.asarray(changed.get(key, old), dtype=old.dtype)
            for key, old in self._model.items()
        }
        for part, round_ in rounds:
            model = part.refine(model, round_)
        return model


def gather_payloads(parts: Sequence[Part]) -> Arrays:
    return {k: a for part in parts for k, a in nest(f"{part.name}/", part.payload()).items()}
