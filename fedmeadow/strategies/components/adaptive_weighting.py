"""Clients' weights that adapt: FedPW's two tracks, and what q-FedAvg and AFL share."""

import math
import os
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import torch

from fedmeadow.common.arrays import Array, Arrays, dot
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Cohort, Local, Proceed, Round, Update

_MOST_THREADS = 12
_PIECE = 8192  # `dot` adds the products of so many entries, and then those sums one by one
_MOST_PIECES = 8  # of a stripe
_MOST_VALUES = 1 << 22  # of all clients in a stripe
RECEIVED_LOSS = "received-loss"


def array_threads() -> Executor:
    """Return threads for NumPy's work on large arrays. No result may depend on their number."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))


def consensus(cohort: Cohort, unit: bool = False) -> tuple[Array, float]:
    """Return each update's product with the sum of all, and the squared norm of their mean.

    The products are the row sums of the Gram matrix. They are found from one reading of the
    updates, a stripe of all clients at a time. With `unit`, every update is first scaled to their
    mean length, so that a long one has no more say.
    """
    count = len(cohort.clients)
    scales = np.ones(count)
    width = _PIECE * min(max(_MOST_VALUES // (count * _PIECE), 1), _MOST_PIECES)

    def of_stripe(name: str, start: int) -> Array:
        deltas = list(cohort.deltas(name, start, start + width))
        total = np.zeros_like(deltas[0])
        for delta, scale in zip(deltas, scales, strict=True):
            total += delta if scale == 1 else scale * delta
        return np.stack([_dots_by_piece(vector, total) for vector in (*deltas, total)])

    with array_threads() as threads:
        if unit:
            squares = np.array(list(threads.map(cohort.squares, cohort.clients)))
            lengths = np.sqrt(squares.cumsum(1)[:, -1])
            scales = np.divide(lengths.mean(), lengths, out=np.zeros(count), where=lengths > 0)
        sizes = {name: math.prod(cohort.shapes[name]) for name in cohort.names}
        stripes = [
            [threads.submit(of_stripe, name, start) for start in range(0, size, width)]
            for name, size in sizes.items()
        ]
    products = np.zeros(count)
    level = 0.0
    for of_array in filter(None, stripes):
        dots = np.hstack([stripe.result() for stripe in of_array]).cumsum(1)[:, -1]
        products += dots[:-1]
        level += float(dots[-1]) / count**2
    return scales * products, level


def _dots_by_piece(first: Array, second: Array) -> Array:
    whole = len(first) - len(first) % _PIECE
    pieces = (vector[:whole].reshape(-1, _PIECE) for vector in (first, second))
    return np.append(np.einsum("ij,ij->i", *pieces), dot(first[whole:], second[whole:]))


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


class WeighsByLoss(Part):
    """A method that weighs each client by the loss of the model as that client received it."""

    slots = frozenset({Slot.WEIGHTS})
    needs_cohort = True

    def train(self, local: Local, proceed: Proceed) -> Trained:
        with torch.no_grad():
            logits = local.model.classify(local.model.features_of(local.examples))
        loss = local.model.task.criterion(logits, local.examples.labels)
        trained = proceed()
        local.reported[RECEIVED_LOSS] = float(loss)
        return trained

    def check(self, update: Update) -> None:
        update.number(RECEIVED_LOSS)

    def losses(self, round_: Round) -> Array:
        """Return those losses, in the order of the round's updates."""
        return np.array([update.metrics[RECEIVED_LOSS] for update in round_.updates])
