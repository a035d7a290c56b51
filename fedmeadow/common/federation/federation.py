"""A simulated federation: the sources, split and dealt to named clients."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import KINDS
from fedmeadow.common.config.settings import Experiment, Partition
from fedmeadow.common.data.checks.groups import WHAT_GROUPS_ARE
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import ExperimentError, InputError
from fedmeadow.common.federation import partition
from fedmeadow.common.federation.declared import load_declared_pool, load_simulated_pool
from fedmeadow.common.federation.duplicates import without_copies
from fedmeadow.common.federation.pool import Pool, load_pool
from fedmeadow.common.federation.sites import list_sites
from fedmeadow.common.modalities.kinds import check_kind
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices, Severity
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
    caveats: list[str] = field(default_factory=list)


def build_federation(experiment: Experiment, secret: int = 0, as_0_3: bool = False) -> Federation:
    """Split and deal the sources. With a `secret`, no example has a say in where others go.

    With `as_0_3`, a table is encoded and let through as it was by that release, whose run it is.
    """
    pool = load_simulated_pool(experiment) if secret else load_pool(experiment)
    check_kind(experiment, {some(experiment.data.sources): pool.spec.kind})
    pool.pooled.check_named(experiment.data)
    pool.targets.check_names(some(experiment.data.sources), pool.spec.classes)
    on_patients, doubts = _check_groups(pool, experiment.data.strict and not as_0_3)
    train, test = _train_and_test(pool, experiment, secret)
    test, given, copies, caveats = without_copies(pool, train, test, experiment.data)
    rng = derive_rng(experiment.seed, "tail")
    train = train[partition.long_tail(pool.strata[train], experiment.partition.imbalance, rng)]
    named, moved = (_by_site if pool.sites else _deal)(pool, train, given, test, experiment, secret)
    notes = [
        *pool.notices.texts(),
        *on_patients,
        *copies,
        *_disclose(moved, named, experiment, secret),
    ]
    if secret and experiment.privacy.unit == "example":
        caveats += _groups_at_several_sites(pool, train)
    classes = pool.spec.classes
    held = named.values()
    trained = np.concatenate([holding.train for holding in held])
    held_out = sum(int((own.validation < pool.portions[-1].stop).sum()) for own in held)
    undealt = len(train) - len(trained) - held_out
    if undealt > 0:
        notes.append(
            f"The partitioner left out {undealt:,} of the {len(train):,} training examples."
        )
    absent = np.flatnonzero(pool.targets[trained].counts() == 0)
    if len(absent):
        notes.append(f"No training examples of: {some(classes[label] for label in absent)}.")
    reporting = {
        name: holding.train
        for name, holding in named.items()
        if len(holding.train) and name != experiment.partition.leave_out
    }
    reports = pool.pooled.client_reports(reporting, experiment, as_0_3)
    has_sites = experiment.partition.scheme in ("column", "domains")
    said = Notices()
    inputs = pool.spec.modality.agree(pool.spec.inputs, experiment, reports, has_sites, said)
    pool = replace(pool, spec=pool.spec.with_inputs(inputs))
    notes += said.texts(Severity.NOTE)
    caveats = [*doubts, *said.texts(Severity.CAVEAT), *caveats]
    federation = Federation(pool, named, test, notes, caveats)
    return _encoded(federation, experiment, as_0_3)


def build_site(
    experiment: Experiment,
    name: str,
    spec: ModelSpec | None,
    secret: int = 0,
    declared: bool = False,
    as_0_3: bool = False,
) -> Federation:
    """One real site, which holds all of its source. With a `secret`, that draws its splits."""
    held = modality_named(experiment.data.kind).name
    if spec and held != spec.kind:
        raise ExperimentError(f"The model takes {KINDS[spec.kind]}, and {name} has {KINDS[held]}.")
    load = load_declared_pool if declared else load_pool
    pool = load(experiment.changed(partition=Partition()), spec, whole=False)
    on_patients, doubts = _check_groups(pool, experiment.data.strict and not as_0_3)
    train, test = _train_and_test(pool, experiment, secret)
    test, given, copies, caveats = without_copies(pool, train, test, experiment.data)
    holding = _holding(pool, name, train, given, test, None, experiment, secret)
    notes = [*pool.notices.texts(), *on_patients, *copies]
    federation = Federation(pool, {name: holding}, test, notes, doubts + caveats)
    return _encoded(federation, experiment, as_0_3)


def with_own_encoding(site: Federation, experiment: Experiment) -> Federation:
    """Return a site as it would be encoded if there were no other site, to show its user."""
    spec = site.pool.spec
    site.pool.pooled.check_named(experiment.data)
    training = {name: holding.train for name, holding in site.holdings.items()}
    reports = site.pool.pooled.client_reports(training, experiment)
    if not reports:
        return site
    said = Notices()
    try:
        inputs = spec.modality.agree(spec.inputs, experiment, reports, False, said)
    except InputError as error:  # too few rows here, which the other sites make up for
        return replace(site, notes=[*site.notes, f"With this site alone: {error}"])
    alone = Notices()
    alone.extend(said, prefix="With this site alone: ")
    site = replace(site, pool=replace(site.pool, spec=spec.with_inputs(inputs)))
    return _encoded(_with_notices(site, alone), experiment)


def _check_groups(pool: Pool, strict: bool) -> tuple[list[str], list[str]]:
    found = Notices()
    pool.pooled.check_groups(strict, found)
    return found.texts(Severity.NOTE), found.texts(Severity.CAVEAT)


def _encoded(federation: Federation, experiment: Experiment, as_0_3: bool = False) -> Federation:
    """Add what shows once the inputs are read as the spec says."""
    found = Notices()
    federation.pool.pooled.check_agreed(experiment.data, found, as_0_3)
    return _with_notices(federation, found)


def _with_notices(federation: Federation, notices: Notices) -> Federation:
    notes = federation.notes + notices.texts(Severity.NOTE)
    caveats = federation.caveats + notices.texts(Severity.CAVEAT)
    return replace(federation, notes=notes, caveats=caveats)


def _groups_at_several_sites(pool: Pool, train: Array) -> list[str]:
    """Return a caveat if there are any. Real sites could not know of them."""
    pairs = np.unique(np.stack([pool.groups[train], pool.homes[train]]), axis=1)
    spread = int((np.unique(pairs[0], return_counts=True)[1] > 1).sum())
    if not spread:
        return []
    return [
        f"{spread:,} groups are trained on at several sites. Epsilon is for a group's examples at "
        "one site, so a patient who attends several is less protected."
    ]


def _by_site(
    pool: Pool, train: Array, validation: Array, test: Array, experiment: Experiment, secret: int
) -> tuple[dict[str, Holding], int]:
    splits = (train, validation, test)
    owned = (partition.by_owner(rows, pool.homes[rows], len(pool.sites)) for rows in splits)
    return {
        name: _holding(pool, name, hand, given, own, None, experiment, secret)
        for name, hand, given, own in zip(pool.sites, *owned, strict=True)
    }, 0


def _deal(
    pool: Pool, train: Array, validation: Array, test: Array, experiment: Experiment, secret: int
) -> tuple[dict[str, Holding], int]:
    """The clients, and how many examples moved to fill the smallest."""
    purposes = ("deal", "deal-test", "deal-validation")
    deal_rng, test_rng, given_rng = (derive_rng(experiment.seed, one) for one in purposes)
    named: dict[str, Holding] = {}
    moved = 0
    digits = len(str(experiment.partition.clients - 1))
    for domain, clients in _tables(pool, experiment):
        own_train, own_test = (pool.within(rows, domain) for rows in (train, test))
        settings = experiment.partition.changed(clients=clients)
        if secret:
            shares = partition.class_shares(len(pool.spec.classes), settings, deal_rng)
            coins = derive_rng(secret, "deal", experiment.seed, domain or "")
            dealt = partition.deal_blindly(
                pool.targets[own_train].blind_strata(), pool.groups[own_train], shares, coins
            )
        else:
            dealt = partition.deal(pool.strata[own_train], settings, deal_rng)
        hands = [own_train[hand] for hand in dealt.hands]
        moved = moved + dealt.moved
        mixes = [pool.strata[hand] for hand in hands]
        tests = partition.deal_like(pool.strata[own_test], mixes, test_rng)
        given = pool.within(validation, domain)
        parts = partition.deal_like(pool.strata[given], mixes, given_rng)
        for hand, part, share in zip(hands, parts, tests, strict=True):
            name = f"client-{len(named):0{digits}}"
            named[name] = _holding(
                pool, name, hand, given[part], own_test[share], domain, experiment, secret
            )
    return named, moved


def _holding(
    pool: Pool,
    name: str,
    hand: Array,
    given: Array,
    test: Array,
    domain: str | None,
    experiment: Experiment,
    secret: int = 0,
) -> Holding:
    """`given` is its part of the source's own validation split."""
    rng = derive_rng(secret or experiment.seed, "validation", name)
    hold_out = partition.hold_out_blindly if secret else partition.hold_out
    train, held = hold_out(hand, experiment.data.validation, rng, pool.groups[hand])
    return Holding(train, np.concatenate([held, given]), test, domain)


def _train_and_test(pool: Pool, experiment: Experiment, secret: int = 0) -> tuple[Array, Array]:
    trains = []
    tests = []
    for number, (portion, index) in enumerate(zip(pool.portions, pool.indexes, strict=True)):
        rows = np.arange(portion.start, portion.stop)
        if not index.train_count:
            raise InputError(_lacks_training(experiment, number))
        train, test = np.split(rows, [index.train_count])
        if secret and not index.has_test:
            rng = derive_rng(secret, "test", number)
            train, test = partition.hold_out_blindly(rows, TEST_SHARE, rng, pool.groups[rows])
        elif not index.has_test:
            train, test = _draw_test(pool, rows)
        if 0 < experiment.data.limit < len(train):
            rng = derive_rng(experiment.seed, "limit", number)
            train = np.sort(rng.choice(train, experiment.data.limit, replace=False))
        trains.append(train)
        tests.append(test)
    return np.concatenate(trains), np.concatenate(tests)


def _draw_test(pool: Pool, rows: Array) -> tuple[Array, Array]:
    """Not by the experiment's seed: runs that are compared must be scored on the same examples."""
    cells = pool.homes[rows] * (pool.strata.max() + 1) + pool.strata[rows]
    parts = [np.arange(len(rows))]
    pairs = np.unique(np.stack([pool.groups[rows], pool.homes[rows]]), axis=1).shape[1]
    if pool.spec.modality.sites_draw_apart and pairs == len(np.unique(pool.groups[rows])):
        # No group spans two sites, so each draws as it would from a file of its own.
        parts = partition.by_owner(parts[0], pool.homes[rows], len(pool.sites))
    held = np.zeros(len(rows), bool)
    for own in filter(len, parts):
        strata = np.unique(cells[own], return_inverse=True)[1]
        rng = derive_rng(0, "test")
        drawn = partition.stratified_split(strata, TEST_SHARE, rng, pool.groups[rows[own]])[1]
        held[own[drawn]] = True
    _check_groups_leave_classes(pool, rows[~held], rows[held], len(np.unique(cells)))
    return rows[~held], rows[held]


def _lacks_training(experiment: Experiment, number: int) -> str:
    names = experiment.data.sources
    if experiment.partition.scheme == "column":
        names = list_sites(names, Reading(experiment.data), Notices())
    return f"{names[number]} holds no training examples. `fedmeadow evaluate` can score it."


def _check_groups_leave_classes(pool: Pool, train: Array, test: Array, strata: int) -> None:
    count = len(np.unique(pool.groups[np.concatenate([train, test])]))
    lost = np.flatnonzero((pool.targets[test].counts() > 0) & (pool.targets[train].counts() == 0))
    if len(lost) and count <= strata:
        raise InputError(
            f"The data has only {count} groups, so all examples of "
            f"{some(pool.spec.classes[label] for label in lost)} would be kept for the test. "
            + WHAT_GROUPS_ARE
        )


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


def _disclose(
    moved: int, holdings: dict[str, Holding], experiment: Experiment, secret: int
) -> list[str]:
    notes = []
    if moved:
        notes.append(
            f"Moved {moved:,} examples from the largest clients, to give each client "
            f"partition.min-samples = {experiment.partition.min_samples}."
        )
    least = experiment.partition.min_samples
    if experiment.partition.scheme == "flower" and (
        short := [
            n for n, own in holdings.items() if 0 < len(own.train) + len(own.validation) < least
        ]
    ):
        notes.append(f"The partitioner leaves {some(short)} below partition.min-samples = {least}.")
    empty = [name for name, holding in holdings.items() if not len(holding.train)]
    if empty and secret:
        notes.append(f"With no training examples, {some(empty)} send noise alone.")
    elif empty:
        notes.append(f"Skipped, with no training examples: {some(empty)}.")
        unscored = sum(len(holdings[name].test) for name in empty)
        if unscored:
            notes.append(f"Their {unscored:,} test examples are not scored.")
    if experiment.partition.scheme == "column" and (
        untested := [name for name, holding in holdings.items() if not len(holding.test)]
    ):
        notes.append(f"No test examples at: {some(untested)}. A column 'split' can assign some.")
    return notes
