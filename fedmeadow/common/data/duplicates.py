"""Images that are both trained and scored on, which makes the scores too high."""

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.pool import Pool
from fedmeadow.common.errors import InputError

_TOLERATED = 0.01  # of a source's test images; well-known data sets hold a few copies


def without_copies(
    pool: Pool, train: Array, test: Array, data: Data
) -> tuple[Array, Array, list[str]]:
    """The test and validation rows to score, and notes."""
    spans = pool.spans + pool.validation_spans
    prints = np.concatenate([span.decoded.fingerprints for span in spans])

    def copied(rows: Array, among: Array) -> Array:
        own: Array = rows[np.isin(prints[rows], prints[among]) & (prints[rows] != 0)]
        return own

    for span in pool.spans if data.strict and not data.drop_duplicates else ():
        own_train, own_test = (r[(span.start <= r) & (r < span.stop)] for r in (train, test))
        if len(copies := copied(own_test, own_train)) > _TOLERATED * len(own_test):
            twin = own_train[prints[own_train] == prints[copies[0]]][0]
            names = span.names()
            first, second = (names[row - span.start] for row in (copies[0], twin))
            raise InputError(
                f"{len(copies):,} of the {len(own_test):,} test images are also training images: "
                f"{first} is the same as {second}. Set data.drop-duplicates = true to leave them "
                "out of the test, or data.strict = false to score them all the same."
            )
    kept, notes = [], []
    for split, rows in (("test", test), ("validation", pool.validation)):
        copies = copied(rows, train)
        kept.append(rows[~np.isin(rows, copies)] if data.drop_duplicates else rows)
        outcome = (
            "They are left out."
            if data.drop_duplicates
            else ("They raise its scores. data.drop-duplicates = true leaves them out.")
        )
        if len(copies):
            notes.append(
                f"{len(copies):,} of the {len(rows):,} {split} images are also training images. "
                + outcome
            )
    return kept[0], kept[1], notes
