"""The schemes that divide examples among clients. All work on positions in an array of strata."""

import ast
import heapq
import inspect
from typing import Any

import numpy as np
from numpy.random import Generator

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Partition
from fedmeadow.common.errors import InputError, explain, import_extra, suggest

_TURNS = 20


def divide(strata: Array, settings: Partition, rng: Generator) -> tuple[list[Array], int]:
    """Return each client's positions, and how many moved to give all `partition.min-samples`."""
    clients = settings.clients
    if clients * settings.min_samples > len(strata):
        raise InputError(
            f"partition.min-samples = {settings.min_samples} cannot be met: {clients:,} clients "
            f"need {clients * settings.min_samples:,} training examples, and there are "
            f"{len(strata):,}. Lower it or partition.clients."
        )
    match settings.scheme:
        case "iid" | "domains":
            parts = np.array_split(rng.permutation(len(strata)), clients)
        case "dirichlet":
            parts = _dirichlet(strata, clients, settings.alpha, rng)
        case "equal-dirichlet":
            parts = _equal_dirichlet(strata, clients, settings.alpha, rng)
        case "shards":
            parts = _shards(strata, clients, settings.shards, rng)
        case "flower":
            parts = _by_flower(settings.partitioner, strata, clients, int(rng.integers(2**31)))
            return list(map(np.sort, parts)), 0
    moved = _top_up(parts, settings.min_samples)
    return list(map(np.sort, parts)), moved


def divide_blindly(strata: Array, groups: Array, shares: Array, rng: Generator) -> list[Array]:
    """Assign each group whole, by a draw of its own, so that no example decides where others go.

    `shares` has a row for each stratum, with each client's chance. A group's first stratum counts.
    """
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    draws = rng.random(len(firsts))
    owners = np.empty(len(firsts), dtype=int)
    for stratum, chances in enumerate(shares):
        members = strata[firsts] == stratum
        owners[members] = np.searchsorted(np.cumsum(chances)[:-1], draws[members])
    return by_owner(np.arange(len(strata)), owners[places], shares.shape[1])


def class_shares(classes: int, settings: Partition, rng: Generator) -> Array:
    """Return each client's share of each class, for `divide_blindly`."""
    if settings.scheme == "dirichlet":
        return rng.dirichlet(np.full(settings.clients, settings.alpha), classes)
    return np.full((classes, settings.clients), 1 / settings.clients)


def long_tail(strata: Array, imbalance: float, rng: Generator) -> Array:
    """Return those to keep: the class of rank r keeps n_max * imbalance^(-r / (C - 1))."""
    classes = sorted(by_stratum(strata, rng), key=len, reverse=True)
    if imbalance == 1 or len(classes) < 2:
        return np.arange(len(strata))
    shares = imbalance ** -np.linspace(0, 1, len(classes))
    quotas = np.floor(len(classes[0]) * shares + 1e-9).astype(int).clip(min=1)
    return np.sort(np.concatenate([rows[:n] for rows, n in zip(classes, quotas, strict=True)]))


def by_owner(rows: Array, owners: Array, count: int) -> list[Array]:
    """Return the rows of each of `count` owners, in their order."""
    sizes = np.bincount(owners, minlength=count)
    return np.split(rows[np.argsort(owners, kind="stable")], np.cumsum(sizes)[:-1])


def divide_like(strata: Array, mixes: list[Array], rng: Generator) -> list[Array]:
    """Divide each stratum in the proportions in which `mixes`, the clients' strata, hold it."""
    known = np.concatenate(mixes)
    holders = np.repeat(np.arange(len(mixes)), [len(mix) for mix in mixes])
    owners = np.empty(len(strata), dtype=int)
    for members in by_stratum(strata, rng):
        chosen = holders[known == strata[members[0]]]
        chosen = chosen if len(chosen) else holders
        spread = (np.arange(len(members)) + rng.random()) * len(chosen) / len(members)
        owners[members] = chosen[spread.astype(int).clip(max=len(chosen) - 1)]
    return by_owner(np.arange(len(strata)), owners, len(mixes))


def _dirichlet(strata: Array, clients: int, alpha: float, rng: Generator) -> list[Array]:
    classes = by_stratum(strata, rng)
    owners = [
        rng.choice(clients, len(members), p=rng.dirichlet(np.full(clients, alpha)))
        for members in classes
    ]
    return by_owner(np.concatenate(classes), np.concatenate(owners), clients)


def _equal_dirichlet(strata: Array, clients: int, alpha: float, rng: Generator) -> list[Array]:
    """Each client draws its own mix of classes, and fills an equal quota from what is left.

    They fill it a little at a time, so that the last clients do not get only the leftovers.
    """
    classes = by_stratum(strata, rng)
    left = np.array([len(members) for members in classes])
    # The floor leaves a client something to draw once its own classes have run out.
    mixes = rng.dirichlet(np.full(len(classes), alpha), clients).clip(min=1e-12)
    counts = np.zeros(mixes.shape, dtype=int)
    for turn in np.array_split(np.arange(len(strata)) % clients, _TURNS):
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


def _shards(strata: Array, clients: int, each: int, rng: Generator) -> list[Array]:
    if clients * each > len(strata):
        raise InputError(
            f"partition.shards = {each} for {clients:,} clients is more shards than the "
            f"{len(strata):,} training examples."
        )
    shards = np.array_split(np.concatenate(by_stratum(strata, rng)), clients * each)
    picks = rng.permutation(len(shards)).reshape(clients, each)
    return [np.concatenate([shards[pick] for pick in row]) for row in picks]


def _top_up(parts: list[Array], minimum: int) -> int:
    """Fill small parts from the largest. Redrawing until all are full may never end."""
    donors = [(-len(part), client) for client, part in enumerate(parts) if len(part) > minimum]
    heapq.heapify(donors)
    moved = 0
    for client in range(len(parts)):
        while len(parts[client]) < minimum:
            _, donor = heapq.heappop(donors)
            count = min(minimum - len(parts[client]), len(parts[donor]) - minimum)
            # Parts are still sorted by stratum, so taking from the end keeps the skew.
            parts[client] = np.concatenate([parts[client], parts[donor][-count:]])
            parts[donor] = parts[donor][:-count]
            moved += count
            if len(parts[donor]) > minimum:
                heapq.heappush(donors, (-len(parts[donor]), donor))
    return moved


def by_stratum(strata: Array, rng: Generator) -> list[Array]:
    """Return the shuffled positions of each stratum that has any, in the order of the strata."""
    shuffled = rng.permutation(len(strata))
    groups = by_owner(shuffled, strata[shuffled], int(strata.max(initial=0)) + 1)
    return [group for group in groups if len(group)]


def _by_flower(call: str, strata: Array, clients: int, seed: int) -> list[Array]:
    """Divide by one of Flower Datasets' partitioners. Its `call` is parsed, and never run."""
    name, arguments = _parse_call(call)
    module = import_extra("flwr_datasets.partitioner", "flwr-datasets", "partition.partitioner")
    if name not in module.__all__:
        raise InputError(f"partition.partitioner: no '{name}'. {suggest(name, module.__all__)}")
    kind = getattr(module, name)
    ours = {"num_partitions": clients, "partition_by": "label", "seed": seed}
    accepted = {key: ours[key] for key in inspect.signature(kind).parameters if key in ours}
    # Shuffled, since some partitioners cut the rows as they come.
    order = np.random.default_rng(seed).permutation(len(strata))
    datasets = import_extra("datasets", "flwr-datasets", "partition.partitioner")
    try:
        partitioner = kind(**accepted | arguments)
        partitioner.dataset = datasets.Dataset.from_dict({"row": order, "label": strata[order]})
        numbers = range(partitioner.num_partitions)
        parts = [np.array(list(partitioner.load_partition(n)["row"]), int) for n in numbers]
    except Exception as error:
        raise InputError(f"partition.partitioner = '{call}' failed: {explain(error)}") from None
    if len(parts) != clients:
        raise InputError(
            f"'{call}' makes {len(parts)} clients, and partition.clients is {clients}."
        )
    return parts


def _parse_call(call: str) -> tuple[str, dict[str, Any]]:
    try:
        match ast.parse(call.strip(), mode="eval").body:
            case ast.Name(name):
                return name, {}
            case ast.Call(ast.Name(name), [], keywords):
                return name, {str(word.arg): ast.literal_eval(word.value) for word in keywords}
    except (SyntaxError, ValueError):
        pass
    raise InputError(f"partition.partitioner = '{call}': write it as Name(keyword=value, ...).")
