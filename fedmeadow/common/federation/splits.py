"""Which of a pool's examples are for training, for validation and for the test."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.checks.groups import WHAT_GROUPS_ARE
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.partition import by_owner, by_stratum
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.notices import Notices
from fedmeadow.common.seeds import derive_rng
from fedmeadow.common.text import some

TEST_SHARE = 0.2
_TOLERATED_COPIES = 0.01  # of a source's test examples; well-known data sets hold a few


class Splits(NamedTuple):
    """Rows of a pool. Those for validation are the sources' own."""

    train: Array
    validation: Array
    test: Array


def split_pool(pool: Pool, experiment: Experiment, secret: int, notices: Notices) -> Splits:
    """Return the sources' own splits, with a test drawn from each source that has none.

    With a `secret`, that is drawn so that no example decides the side of another.
    """
    trains = []
    tests = []
    for number, portion in enumerate(pool.portions):
        index = portion.index
        if not index.train_count:
            raise InputError(
                f"{index.name} holds no training examples. `fedmeadow evaluate` can score it."
            )
        rows = np.arange(portion.start, portion.stop)
        if index.has_test:
            train, test = np.split(rows, [index.train_count])
        elif secret:
            rng = derive_rng(secret, "test", number)
            train, test = hold_out_blindly(rows, TEST_SHARE, rng, pool.groups[rows])
        else:
            train, test = _draw_test(pool, rows)
        if 0 < experiment.data.limit < len(train):
            rng = derive_rng(experiment.seed, "limit", number)
            train = np.sort(rng.choice(train, experiment.data.limit, replace=False))
        trains.append(train)
        tests.append(test)
    splits = Splits(np.concatenate(trains), pool.validation, np.concatenate(tests))
    return _check_copies(pool, splits, experiment.data, notices)


def hold_out(rows: Array, share: float, rng: Generator, groups: Array) -> tuple[Array, Array]:
    """Return the rest and a `share` of the rows, in whole groups. One is always left."""
    distinct = np.unique(groups)
    count = min(round(share * len(distinct)), max(len(distinct) - 1, 0))
    held = np.isin(groups, rng.permutation(distinct)[:count])
    return np.sort(rows[~held]), np.sort(rows[held])


def hold_out_blindly(
    rows: Array, share: float, rng: Generator, groups: Array
) -> tuple[Array, Array]:
    """Do as `hold_out`, but by a coin for each group, so that no example decides another's side."""
    distinct, places = np.unique(groups, return_inverse=True)
    held = (rng.random(len(distinct)) < share)[places]
    return rows[~held], rows[held]


def draw_stratified(strata: Array, share: float, rng: Generator, groups: Array) -> Array:
    """Return a mask of a `share` of each stratum. One of two or more appears on both sides.

    A group stays whole, and counts as one example of its rarest stratum.
    """
    rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
    distinct, places = np.unique(groups[rarest_first], return_index=True)
    firsts = rarest_first[places]
    members = by_stratum(strata[firsts], rng)
    if len(members) == len(firsts) < len(strata):  # no stratum has a group to spare
        members = [rng.permutation(len(firsts))]
    chosen = [among[: max(round(share * len(among)), len(among) > 1)] for among in members]
    return np.isin(np.searchsorted(distinct, groups), np.concatenate(chosen))


def _draw_test(pool: Pool, rows: Array) -> tuple[Array, Array]:
    """No seed has a say, since runs that are compared must be scored on the same examples."""
    site_numbers = pool.site_numbers[rows]
    groups = pool.groups[rows]
    cells = site_numbers * (pool.strata.max() + 1) + pool.strata[rows]
    parts = [np.arange(len(rows))]
    if pool.spec.modality.sites_draw_apart and not pool.groups_at_several_sites(rows):
        # Each site draws as it would from a file of its own.
        parts = by_owner(parts[0], site_numbers, len(pool.sites))
    held = np.zeros(len(rows), bool)
    for part in filter(len, parts):
        strata = np.unique(cells[part], return_inverse=True)[1]
        held[part] = draw_stratified(strata, TEST_SHARE, derive_rng(0, "test"), groups[part])
    train = rows[~held]
    test = rows[held]
    lost = np.flatnonzero((pool.targets[test].counts() > 0) & (pool.targets[train].counts() == 0))
    group_count = len(np.unique(groups))
    if len(lost) and group_count <= len(np.unique(cells)):
        raise InputError(
            f"The data has only {group_count} groups, so all examples of "
            f"{some(pool.spec.classes[label] for label in lost)} would be kept for the test. "
            + WHAT_GROUPS_ARE
        )
    return train, test


def _check_copies(pool: Pool, splits: Splits, data: Data, notices: Notices) -> Splits:
    """Refuse, drop or report examples that are both trained and scored on."""
    portions = pool.portions + pool.validation_portions
    prints = np.concatenate([portion.stored.fingerprints for portion in portions])
    modality = pool.spec.modality
    if modality.copies_are_faults and data.strict and not data.drop_duplicates:
        _refuse_copies(pool, splits)
    kept = {}
    for split, rows in (("test", splits.test), ("validation", splits.validation)):
        is_copy = _are_copies(prints[rows], prints[splits.train])
        kept[split] = rows[~is_copy] if data.drop_duplicates else rows
        if not is_copy.any():
            continue
        found = (
            f"{is_copy.sum():,} of the {len(rows):,} {split} {modality.noun} are also training "
            f"{modality.noun}."
        )
        if data.drop_duplicates:
            notices.note(f"{found} They are left out.")
        else:
            matters = is_copy.mean() > _TOLERATED_COPIES and not modality.copies_are_faults
            tell = notices.caveat if matters else notices.note
            tell(f"{found} They raise its scores. data.drop-duplicates = true leaves them out.")
    return Splits(splits.train, **kept)


def _refuse_copies(pool: Pool, splits: Splits) -> None:
    noun = pool.spec.modality.noun
    for portion in pool.portions:
        prints = portion.stored.fingerprints
        train = portion.places_of(splits.train)
        test = portion.places_of(splits.test)
        copies = test[_are_copies(prints[test], prints[train])]
        if len(copies) > _TOLERATED_COPIES * len(test):
            twin = train[prints[train] == prints[copies[0]]][0]
            names = portion.stored.names()
            raise InputError(
                f"{len(copies):,} of the {len(test):,} test {noun} are also training {noun}: "
                f"{names[copies[0]]} is the same as {names[twin]}. Set data.drop-duplicates = true "
                "to leave them out of the test, or data.strict = false to score them all the same."
            )


def _are_copies(fingerprints: Array, among: Array) -> Array:
    return np.asarray(np.isin(fingerprints, among) & (fingerprints != 0))
