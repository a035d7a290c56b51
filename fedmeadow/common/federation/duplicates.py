"""Examples that are both trained and scored on, which makes the scores too high."""

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.pool import Pool

_TOLERATED = 0.01  # of a source's test images; well-known data sets hold a few copies


def without_copies(
    pool: Pool, train: Array, test: Array, data: Data
) -> tuple[Array, Array, list[str], list[str]]:
    """The test and validation rows to score, notes and caveats."""
    portions = pool.portions + pool.validation_portions
    prints = np.concatenate([portion.stored.fingerprints for portion in portions])

    def copied(rows: Array, among: Array) -> Array:
        own: Array = rows[np.isin(prints[rows], prints[among]) & (prints[rows] != 0)]
        return own

    noun = pool.spec.modality.noun
    are_faults = pool.spec.modality.copies_are_faults
    refuses = data.strict and not data.drop_duplicates and are_faults
    for span, namer in zip(pool.portions, pool.namers, strict=False) if refuses else ():
        own_train, own_test = (r[(span.start <= r) & (r < span.stop)] for r in (train, test))
        copies = copied(own_test, own_train)
        if len(copies) > _TOLERATED * len(own_test):
            twin = own_train[prints[own_train] == prints[copies[0]]][0]
            names = namer()
            first, second = (names[row - span.start] for row in (copies[0], twin))
            raise InputError(
                f"{len(copies):,} of the {len(own_test):,} test {noun} are also training {noun}: "
                f"{first} is the same as {second}. Set data.drop-duplicates = true to leave them "
                "out of the test, or data.strict = false to score them all the same."
            )
    kept = []
    notes = list[str]()
    caveats = list[str]()
    for split, rows in (("test", test), ("validation", pool.validation)):
        copies = copied(rows, train)
        kept.append(rows[~np.isin(rows, copies)] if data.drop_duplicates else rows)
        outcome = (
            "They are left out."
            if data.drop_duplicates
            else ("They raise its scores. data.drop-duplicates = true leaves them out.")
        )
        if len(copies):
            many = len(copies) > _TOLERATED * len(rows) and not data.drop_duplicates
            (caveats if many and not are_faults else notes).append(
                f"{len(copies):,} of the {len(rows):,} {split} {noun} are also training {noun}. "
                + outcome
            )
    return kept[0], kept[1], notes, caveats
