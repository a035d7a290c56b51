"""The method `fedheal`."""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Array, Arrays, dot
from fedmeadow.common.config.table import Table
from fedmeadow.strategies.components.adaptive_weighting import shares_of
from fedmeadow.strategies.contract.declaration import ANY_TASK, READS_SINGLE_UPDATES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Cohort, Round


class FedHEAL(Part):
    """FedHEAL (Chen et al., 2024): keep entries of a client's usual sign; favour large updates.

    For each client and coordinate, it counts the rounds in which the weight did not rise.
    """

    name = "fedheal"
    declares = Declaration(
        tasks=ANY_TASK, private_under=("example",), why_not_private=READS_SINGLE_UPDATES
    )
    slots = frozenset({Slot.WEIGHTS, Slot.COMBINE})
    needs_cohort = True

    class Options(Table):
        threshold: float = Field(0.3, ge=0, lt=1)
        """An entry is dropped if it had this sign in no more than this share of the client's
        rounds."""
        momentum: float = Field(0.4, gt=0, le=1)
        """The share of a round's distances in the velocity of the clients' weights."""

    options: Options

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        distances = np.zeros(len(round_.updates))
        for name in cohort.names:
            masked = (delta * kept for _, delta, kept in self._masks(cohort, name, round_))
            distances += [math.sqrt(dot(delta, delta)) for delta in masked]
        keys = [f"weight/{update.name}" for update in round_.updates]
        beta = self.options.momentum
        start = (1 / round_.population, 0.0)
        position, velocity = np.array([self.state.get(key, start) for key in keys]).T
        velocity = (1 - beta) * velocity + beta * shares_of(distances)
        self.state.update(zip(keys, np.stack([position + velocity, velocity], axis=1), strict=True))
        return shares_of(position + velocity)

    def combine(self, cohort: Cohort, coefficients: Array, round_: Round) -> Arrays:
        combined = {}
        for name in cohort.names:
            total = mass = np.zeros(1)
            masks = self._masks(cohort, name, round_)
            for (client, delta, kept), weight in zip(masks, coefficients, strict=True):
                total = total + weight * delta * kept
                mass = mass + weight * kept
                counter = np.min_scalar_type(round_.number)  # this state is as large as the model
                falls = self.state.get(f"falls/{client}/{name}", 0)
                self.state[f"falls/{client}/{name}"] = np.add(falls, (delta <= 0).astype(counter))
            combined[name] = np.divide(total, mass, out=np.zeros_like(total), where=mass > 0)
        for update in round_.updates:
            key = f"rounds/{update.name}"
            self.state[key] = np.asarray(self.state.get(key, 0) + 1)
        return combined

    def _masks(
        self, cohort: Cohort, name: str, round_: Round
    ) -> Iterator[tuple[str, Array, Array]]:
        """Yield each client's name, its delta of one array, and which entries of that count."""
        for update, delta in zip(round_.updates, cohort.deltas(name), strict=True):
            kept = np.ones(len(delta), dtype=bool)
            rounds = int(self.state.get(f"rounds/{update.name}", 0))
            if rounds:
                falls = self.state[f"falls/{update.name}/{name}"].astype(np.int64)
                kept = np.where(delta <= 0, falls, rounds - falls) / rounds > self.options.threshold
            yield update.name, delta, kept
