"""FedPW's client weights: one track follows consensus between updates, the other their losses."""

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, dot
from fedmeadow.strategies.components.by_array import for_each_array
from fedmeadow.strategies.contract.views import Cohort


def consensus(cohort: Cohort, count: int, unit: bool = False) -> tuple[Array, float]:
    """Each update's product with the sum of all, and the squared norm of their mean.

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
    for own, square in for_each_array(products_and_square, cohort.names).values():
        products += own
        level += square / count**2
    return scales * products, level


def shares_of(values: Array) -> Array:
    """Negative values count as 0. If none is positive, all shares are equal."""
    positive = values.clip(min=0)
    return positive / positive.sum() if positive.any() else np.full(len(values), 1 / len(values))


def advance(
    state: Arrays, track: str, clients: list[str], shares: Array, level: float, beta: float
) -> Array:
    """One round of a track, with momentum that fades as `level` falls. Absent clients wait."""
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
    """The consensus track's say: the track with more spread leads."""
    spread = by_consensus.std() + by_loss.std()
    return float(by_consensus.std() / spread) if spread >= 1e-12 else 0.5
