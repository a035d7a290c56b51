"""Dealing examples to clients. Everything here works on positions in an array of labels."""

import heapq
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Partition
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.flower_partition import flower_hands

_TURNS = 20


@dataclass(frozen=True)
class Dealt:
    hands: list[Array]
    moved: int  # examples that changed hands to give everyone `min-samples`


def deal(labels: Array, settings: Partition, rng: Generator) -> Dealt:
    clients = settings.clients
    if clients * settings.min_samples > len(labels):
        raise InputError(
            f"partition.min-samples = {settings.min_samples} cannot be met: {clients:,} clients "
            f"need {clients * settings.min_samples:,} training examples, and there are "
            f"{len(labels):,}. Lower it or partition.clients."
        )
    match settings.scheme:
        case "iid" | "domains":
            hands = np.array_split(rng.permutation(len(labels)), clients)
        case "dirichlet":
            hands = _dirichlet(labels, clients, settings.alpha, rng)
        case "equal-dirichlet":
            hands = _equal_dirichlet(labels, clients, settings.alpha, rng)
        case "shards":
            hands = _shards(labels, clients, settings.shards, rng)
        case "flower":
            hands = flower_hands(settings.partitioner, labels, clients, int(rng.integers(2**31)))
            return Dealt([np.sort(hand) for hand in hands], 0)
    moved = _top_up(hands, settings.min_samples)
    return Dealt([np.sort(hand) for hand in hands], moved)


def deal_blindly(labels: Array, groups: Array, shares: Array, rng: Generator) -> Dealt:
    """Deal each group whole, by a draw of its own, so that no example decides where others go.

    `shares` has a row for each class, with each client's chance. A group's first label counts.
    """
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    draws = rng.random(len(firsts))
    owners = np.empty(len(firsts), dtype=int)
    for label, chances in enumerate(shares):
        members = labels[firsts] == label
        owners[members] = np.searchsorted(np.cumsum(chances)[:-1], draws[members])
    return Dealt(by_owner(np.arange(len(labels)), owners[places], shares.shape[1]), moved=0)


def class_shares(classes: int, settings: Partition, rng: Generator) -> Array:
    """Return each client's share of each class, for `deal_blindly`."""
    if settings.scheme == "dirichlet":
        return rng.dirichlet(np.full(settings.clients, settings.alpha), classes)
    return np.full((classes, settings.clients), 1 / settings.clients)


def long_tail(labels: Array, imbalance: float, rng: Generator) -> Array:
    """The examples to keep: the class of rank r keeps n_max * imbalance^(-r / (C - 1))."""
    classes = sorted(_by_class(labels, rng), key=len, reverse=True)
    if imbalance == 1 or len(classes) < 2:
        return np.arange(len(labels))
    shares = imbalance ** -np.linspace(0, 1, len(classes))
    quotas = np.floor(len(classes[0]) * shares + 1e-9).astype(int).clip(min=1)
    return np.sort(np.concatenate([c[:quota] for c, quota in zip(classes, quotas, strict=True)]))


def stratified_split(
    labels: Array, share: float, rng: Generator, groups: Array | None = None
) -> tuple[Array, Array]:
    """The rest and `share` of each class. A class of two or more appears on both sides.

    A group stays whole, and counts as one example of its rarest class.
    """
    everything = np.arange(len(labels))
    own = everything if groups is None else groups
    rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
    names, places = np.unique(own[rarest_first], return_index=True)
    firsts = rarest_first[places]
    members = np.searchsorted(names, own)
    classes = _by_class(labels[firsts], rng)
    if groups is not None and len(firsts) < len(labels) and len(classes) == len(firsts):
        classes = [rng.permutation(len(firsts))]  # no class has a group to spare
    chosen = np.concatenate([c[: max(round(share * len(c)), len(c) > 1)] for c in classes])
    held = np.isin(members, chosen)
    return everything[~held], everything[held]


def hold_out(
    hand: Array, share: float, rng: Generator, groups: Array | None = None
) -> tuple[Array, Array]:
    """The rest and `share` of a hand, in whole groups, always leaving one to train on."""
    own = hand if groups is None else groups
    distinct = np.unique(own)
    count = min(round(share * len(distinct)), max(len(distinct) - 1, 0))
    held = np.isin(own, rng.permutation(distinct)[:count])
    return np.sort(hand[~held]), np.sort(hand[held])


def hold_out_blindly(
    hand: Array, share: float, rng: Generator, groups: Array
) -> tuple[Array, Array]:
    """As `hold_out`, but by a coin for each group, so that no example decides another's side."""
    distinct, places = np.unique(groups, return_inverse=True)
    held = (rng.random(len(distinct)) < share)[places]
    return hand[~held], hand[held]


def by_owner(rows: Array, owners: Array, count: int) -> list[Array]:
    sizes = np.bincount(owners, minlength=count)
    return np.split(rows[np.argsort(owners, kind="stable")], np.cumsum(sizes)[:-1])


def deal_like(labels: Array, models: list[Array], rng: Generator) -> list[Array]:
    """Deal each class in the proportions in which `models`, the clients' labels, hold it."""
    known = np.concatenate(models)
    holders = np.repeat(np.arange(len(models)), [len(model) for model in models])
    owners = np.empty(len(labels), dtype=int)
    for members in _by_class(labels, rng):
        pool = holders[known == labels[members[0]]]
        pool = pool if len(pool) else holders
        spread = (np.arange(len(members)) + rng.random()) * len(pool) / len(members)
        owners[members] = pool[spread.astype(int).clip(max=len(pool) - 1)]
    return by_owner(np.arange(len(labels)), owners, len(models))


def _dirichlet(labels: Array, clients: int, alpha: float, rng: Generator) -> list[Array]:
    classes = _by_class(labels, rng)
    owners = [
        rng.choice(clients, len(members), p=rng.dirichlet(np.full(clients, alpha)))
        for members in classes
    ]
    return by_owner(np.concatenate(classes), np.concatenate(owners), clients)


def _equal_dirichlet(labels: Array, clients: int, alpha: float, rng: Generator) -> list[Array]:
    """Each client draws its own mix of classes, and fills an equal quota from what is left.

    They fill it a little at a time, so that the last clients do not get only the leftovers.
    """
    classes = _by_class(labels, rng)
    left = np.array([len(members) for members in classes])
    # The floor leaves a client something to draw once its own classes have run out.
    mixes = rng.dirichlet(np.full(len(classes), alpha), clients).clip(min=1e-12)
    counts = np.zeros(mixes.shape, dtype=int)
    for turn in np.array_split(np.arange(len(labels)) % clients, _TURNS):
        quotas = np.bincount(turn, minlength=clients)
        for client in rng.permutation(np.flatnonzero(quotas)):
            while quotas[client]:
                mix = mixes[client] * (left > 0)
                drawn = np.minimum(rng.multinomial(quotas[client], mix / mix.sum()), left)
                counts[client] += drawn
                left -= drawn
                quotas[client] -= drawn.sum()
    owners = [np.repeat(np.arange(clients), column) for column in counts.T]
    return by_owner(np.concatenate(classes), np.concatenate(owners), clients)


def _shards(labels: Array, clients: int, each: int, rng: Generator) -> list[Array]:
    if clients * each > len(labels):
        raise InputError(
            f"partition.shards = {each} for {clients:,} clients is more shards than the "
            f"{len(labels):,} training examples."
        )
    shards = np.array_split(np.concatenate(_by_class(labels, rng)), clients * each)
    picks = rng.permutation(len(shards)).reshape(clients, each)
    return [np.concatenate([shards[pick] for pick in row]) for row in picks]


def _top_up(hands: list[Array], minimum: int) -> int:
    """Fill short hands from the largest. Redrawing until all are full may never end."""
    donors = [(-len(hand), client) for client, hand in enumerate(hands) if len(hand) > minimum]
    heapq.heapify(donors)
    moved = 0
    for client in range(len(hands)):
        while (missing := minimum - len(hands[client])) > 0:
            _, donor = heapq.heappop(donors)
            count = min(missing, len(hands[donor]) - minimum)
            # Hands are still grouped by class, so a gift from the end keeps the skew.
            hands[client] = np.concatenate([hands[client], hands[donor][-count:]])
            hands[donor] = hands[donor][:-count]
            moved += count
            if len(hands[donor]) > minimum:
                heapq.heappush(donors, (-len(hands[donor]), donor))
    return moved


def _by_class(labels: Array, rng: Generator) -> list[Array]:
    """The shuffled members of each class that has any, in label order."""
    shuffled = rng.permutation(len(labels))
    groups = by_owner(shuffled, labels[shuffled], int(labels.max(initial=0)) + 1)
    return [group for group in groups if len(group)]
