"""A simulated federation: the sources, split and dealt to named clients."""

from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config import Experiment
from fedmeadow.common.data import partition
from fedmeadow.common.data.pool import Pool, load_pool
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.seeds import derive_rng
from fedmeadow.common.text import some

TEST_SHARE = 0.2


@dataclass(frozen=True)
class Holding:
    """One client's examples, as rows of the pool."""

    train: Array
    validation: Array
    test: Array
    domain: str | None  # if it was dealt one domain alone


@dataclass(frozen=True)
class Federation:
    pool: Pool
    holdings: dict[str, Holding]
    test: Array
    notes: list[str]


def build_federation(experiment: Experiment) -> Federation:
    pool, seed = load_pool(experiment), experiment.seed
    if len(pool.spec.classes) < 2:
        sources = some(experiment.data.sources)
        raise InputError(f"{sources} has one class; a classifier needs two or more.")
    splits = [_train_and_test(pool, domain, experiment) for domain in range(len(pool.domains))]
    train, test = map(np.concatenate, zip(*splits, strict=True))
    rng = derive_rng(seed, "tail")
    train = train[partition.long_tail(pool.labels[train], experiment.partition.imbalance, rng)]

    deal_rng, test_rng = (derive_rng(seed, purpose) for purpose in ("deal", "deal-test"))
    named: dict[str, Holding] = {}
    moved, digits = 0, len(str(experiment.partition.clients - 1))
    for domain, clients in _tables(pool, experiment):
        own_train, own_test = (pool.within(rows, domain) for rows in (train, test))
        settings = experiment.partition.changed(clients=clients)
        dealt = partition.deal(pool.labels[own_train], settings, deal_rng)
        hands, moved = [own_train[hand] for hand in dealt.hands], moved + dealt.moved
        mixes = [pool.labels[hand] for hand in hands]
        tests = partition.deal_like(pool.labels[own_test], mixes, test_rng)
        for hand, share in zip(hands, tests, strict=True):
            name = f"client-{len(named):0{digits}}"
            named[name] = _holding(name, hand, own_test[share], domain, experiment)

    notes = [*pool.notes, *_disclose(moved, named, experiment)]
    classes = pool.spec.classes
    if absent := sorted(set(range(len(classes))) - set(pool.labels[train].tolist())):
        notes.append(f"No training examples of: {some(classes[label] for label in absent)}.")
    return Federation(pool, named, test, notes)


def build_site(experiment: Experiment, name: str, spec: ModelSpec | None) -> Federation:
    """One real site, which holds all of its source."""
    pool = load_pool(experiment, spec)
    train, test = _train_and_test(pool, 0, experiment)
    return Federation(pool, {name: _holding(name, train, test, None, experiment)}, test, pool.notes)


def _holding(
    name: str, hand: Array, test: Array, domain: str | None, experiment: Experiment
) -> Holding:
    rng = derive_rng(experiment.seed, "validation", name)
    return Holding(*partition.hold_out(hand, experiment.data.validation, rng), test, domain)


def _train_and_test(pool: Pool, domain: int, experiment: Experiment) -> tuple[Array, Array]:
    rows = np.flatnonzero(pool.origins == domain)
    train, test = np.split(rows, [pool.train_counts[domain]])
    if not pool.tested[domain]:
        # Not the experiment's seed: runs that are compared must be scored on the same examples.
        kept, held = partition.stratified_split(
            pool.labels[rows], TEST_SHARE, derive_rng(0, "test")
        )
        train, test = rows[kept], rows[held]
    if 0 < experiment.data.limit < len(train):
        rng = derive_rng(experiment.seed, "limit", domain)
        train = np.sort(rng.choice(train, experiment.data.limit, replace=False))
    return train, test


def _tables(pool: Pool, experiment: Experiment) -> list[tuple[str | None, int]]:
    """The groups that are dealt apart: each domain, or None for all, with its number of clients."""
    clients = experiment.partition.clients
    if experiment.partition.scheme != "domains":
        return [(None, clients)]
    each, spare = divmod(clients, len(pool.domains))
    if not each:
        raise InputError(
            f"partition.clients = {clients} is fewer than the {len(pool.domains)} domains."
        )
    return [(domain, each + (index < spare)) for index, domain in enumerate(pool.domains)]


def _disclose(moved: int, holdings: dict[str, Holding], experiment: Experiment) -> list[str]:
    notes = []
    if moved:
        notes.append(
            f"Moved {moved:,} examples from the largest clients, to give each client "
            f"partition.min-samples = {experiment.partition.min_samples}."
        )
    if empty := [name for name, holding in holdings.items() if not len(holding.train)]:
        notes.append(f"Skipped, with no training examples: {some(empty)}.")
    return notes
