"""Clients' weights that adapt: FedPW's two tracks, and what q-FedAvg and AFL share."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from fedmeadow.common.arrays import Array, Arrays, dot
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Cohort, Local, Proceed, Round, Update

T = TypeVar("T")
_MOST_THREADS = 4  # each holds several copies of its array
RECEIVED_LOSS = "received-loss"


def consensus(cohort: Cohort, count: int, unit: bool = False) -> tuple[Array, float]:
    """Return each update's product with the sum of all, and the squared norm of their mean.

    The products are the row sums of the Gram matrix, found in time linear in the cohort. With
    `unit`, every update is first scaled to their mean length, so that a long one has no more say.
    """
    products = np.zeros(count)
    level = 0.0
    scales = np.ones(count)

    def squares(name: str) -> list[float]:
        return [dot(delta, delta) for delta in cohort.deltas(name)]

    def products_and_square(name: str) -> tuple[list[float], float]:
        total = np.zeros(0)
        for delta, scale in zip(cohort.deltas(name), scales, strict=True):
            delta = delta if scale == 1 else scale * delta
            total = np.add(total, delta, out=total) if total.size else delta.copy()
        return [dot(delta, total) for delta in cohort.deltas(name)], dot(total, total)

    if unit:
        lengths = np.sqrt(np.sum(list(for_each_array(squares, cohort.names).values()), axis=0))
        scales = np.divide(lengths.mean(), lengths, out=np.zeros(count), where=lengths > 0)
    for of_array, square in for_each_array(products_and_square, cohort.names).values():
        products += of_array
        level += square / count**2
    return scales * products, level


def shares_of(values: Array) -> Array:
    """Return shares that sum to 1. Negative values count as 0, and zeros share equally."""
    positive = values.clip(min=0)
    return positive / positive.sum() if positive.any() else np.full(len(values), 1 / len(values))


def advance(
    state: Arrays, track: str, clients: list[str], shares: Array, level: float, beta: float
) -> Array:
    """Advance one of FedPW's tracks by a round, and return the clients' weights on it.

    Its momentum fades as `level` falls. Absent clients keep their state.
    """
    count = len(clients)
    keys = [f"{track}/clients/{name}" for name in clients]
    if f"{track}/scalars" not in state:
        mass = beta
        first_level = level
        position = velocity = count * shares
    else:
        mass, first_level = state[f"{track}/scalars"]
        rate = min(beta * level / first_level, 1.0) if first_level else beta
        first_level = first_level or level
        mass = (1 - rate) * mass + rate
        position, velocity = np.array([state.get(key, (1.0, 1.0)) for key in keys]).T
        velocity = (1 - rate / mass) * velocity + (rate / mass) * count * shares
        position = count * shares_of(position + mass * velocity)
    state[f"{track}/scalars"] = np.array([mass, first_level])
    state.update(zip(keys, np.stack([position, velocity], axis=1), strict=True))
    return np.asarray(position / count)


def balance(by_consensus: Array, by_loss: Array) -> float:
    """Return the consensus track's share of the say. The track with more spread leads."""
    spread = by_consensus.std() + by_loss.std()
    return float(by_consensus.std() / spread) if spread >= 1e-12 else 0.5


def for_each_array(work: Callable[[str], T], names: Sequence[str]) -> dict[str, T]:
    """Return `work(name)` for each name, from threads that NumPy lets run side by side.

    The arrays must not depend on each other. Then no result depends on the threads.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        last_first = {name: threads.submit(work, name) for name in reversed(names)}  # the largest
        return {name: last_first[name].result() for name in names}


class WeighsByLoss(Part):
    """A method that weighs each client by the loss of the model as that client received it."""

    slots = frozenset({Slot.WEIGHTS})
    needs_cohort = True

    def train(self, local: Local, proceed: Proceed) -> Trained:
        with torch.no_grad():
            logits = local.model.classify(local.model.extract(local.examples.inputs))
        loss = local.model.task.criterion(logits, local.examples.labels)
        trained = proceed()
        local.reported[RECEIVED_LOSS] = float(loss)
        return trained

    def check(self, update: Update) -> None:
        update.number(RECEIVED_LOSS)

    def losses(self, round_: Round) -> Array:
        """Return those losses, in the order of the round's updates."""
        return np.array([update.metrics[RECEIVED_LOSS] for update in round_.updates])
