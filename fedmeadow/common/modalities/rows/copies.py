"""Which rows of a table or of texts are copies, and which are only equal by chance."""

import hashlib
import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import Joined, distinct
from fedmeadow.common.data.groups.candidates import DATE, looks_like_a_unit
from fedmeadow.common.names.spelling import column_key

_CHANCE_BITS = 12  # two rows are copies only if chance would make them equal this seldom
_CHANCE_BITS_IF_MOST = 4  # that is enough if most such rows repeat
_FEWEST_IDS = 20
_DATE = re.compile(DATE)
_SHOWN = 20  # cells, which show whether a column holds dates


def fingerprints_of(table: Joined, headings: Sequence[str], are_texts: bool) -> Array:
    """Return a number a row that is equal for copies, and 0 for a row that may well recur.

    Only the columns of these `headings` count. An id or the date of an export would hide a copy.
    """
    fingerprints = _fingerprints(table, headings, are_texts)
    undated = [heading for heading in headings if are_texts or not _holds_dates(table, heading)]
    if len(undated) == len(headings):
        return fingerprints
    # Rows that say too little without their dates may still be copies with them.
    without_dates = _fingerprints(table, undated, are_texts)
    return np.where(without_dates, without_dates, fingerprints)


def _holds_dates(table: Joined, heading: str) -> bool:
    cells = table.column(heading, everywhere=False)[:_SHOWN].to_pylist()
    return 2 * sum(map(bool, map(_DATE.match, cells))) > len(cells)


def _fingerprints(table: Joined, headings: Sequence[str], are_texts: bool) -> Array:
    headings = sorted(headings, key=column_key)
    columns = [table.column(heading, everywhere=False) for heading in headings]
    if are_texts:
        hashes = hash_rows([pc.utf8_lower(columns[0])], len(table))
        bits = pc.utf8_length(columns[0]).to_numpy()  # English has about one bit a letter
    else:
        named = zip(headings, columns, strict=True)
        columns = [cells for heading, cells in named if not _is_an_id(table, heading, cells)]
        if len(columns) < 2:  # nothing would tell a copy from a common value
            return np.zeros(len(table), np.int64)
        hashes = hash_rows(columns, len(table))
        bits = _bits_in_rows(columns, originals=np.unique(hashes, return_index=True)[1])
    margin = bits - math.log2(len(table))
    unlikely = hashes[margin > _CHANCE_BITS_IF_MOST]
    most_repeat = len(unlikely) > len(table) / 2 and len(np.unique(unlikely)) < 0.7 * len(unlikely)
    least = _CHANCE_BITS_IF_MOST if most_repeat else _CHANCE_BITS
    fingerprints: Array = hashes * (margin > least)
    return fingerprints


def hash_rows(columns: Sequence[pa.StringArray], count: int) -> Array:
    """Return a hash of each of the `count` rows."""
    if not columns:
        return np.zeros(count, np.int64)
    rows = pc.binary_join_element_wise(*columns, "\0").cast(pa.binary()).to_pylist()
    digests = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")


def _is_an_id(table: Joined, heading: str, cells: pa.StringArray) -> bool:
    """Say whether a column has no decimals, and is named as an id or never repeats in a file."""
    kinds, codes = distinct(cells)
    if looks_like_a_unit(heading) and len(kinds) >= _FEWEST_IDS:
        return True
    if len(kinds) < max(map(len, table.frames)):
        return False
    if pc.any(pc.match_substring_regex(kinds, r"^-?\d*[.,]\d*[1-9]")).as_py():
        return False
    # The files of two splits may each count their rows from 1.
    return all(len(np.unique(part)) == len(part) for part in np.split(codes, table.starts[1:-1]))


def _bits_in_rows(columns: Sequence[pa.StringArray], originals: Array) -> Array:
    """Return how seldom another row would equal each by chance. `originals` has one of each."""
    count = len(columns[0])
    all_codes = [distinct(cells)[1] for cells in columns]
    richest = int(np.argmax([codes.max() for codes in all_codes]))
    rng = np.random.default_rng(0)
    bits = np.zeros(count)
    rest = np.zeros(count, np.int64)  # a hash of all columns but the richest
    for place, codes in enumerate(all_codes):
        bits += _information(codes, originals)
        if place != richest:
            rest ^= rng.integers(1 << 62, size=codes.max() + 1)[codes]
    # Columns depend on each other, as one-hot ones do, so their bits add up to too many. That
    # shows in other rows which differ in the richest column alone.
    patterns = np.unique(rest, return_inverse=True)[1]
    near_misses = np.bincount(patterns[originals])[patterns] - 1
    at_most = _information(all_codes[richest], originals) + np.log2(count / near_misses.clip(1))
    return np.where(near_misses, np.minimum(bits, at_most), bits)


def _information(codes: Array, originals: Array) -> Array:
    """Return the bits in each row's cell: how seldom another row would have it by chance."""
    chances = np.bincount(codes) / len(codes)
    counts = np.bincount(codes[originals], minlength=len(chances))
    # A value that only one row and its copies have is as rare as any two equal cells are.
    coincidence = ((counts * (counts - 1)).sum() + 1) / len(originals) ** 2
    chances = np.where(counts == 1, np.minimum(chances, coincidence), chances)
    bits: Array = -np.log2(chances)[codes]
    return bits
