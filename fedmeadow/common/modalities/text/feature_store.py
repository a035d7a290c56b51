"""A frozen encoder's features of each text, kept for later rounds, workers and runs.

It is a cache: what is lost, damaged or cannot be written is computed again.
"""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.cache_folder import DECODED, cache_folder, mark_used
from fedmeadow.common.notices import tell
from fedmeadow.common.storage import make_private

_FILE = "features-1.sqlite"  # with the version of its format
_TABLE = "CREATE TABLE IF NOT EXISTS features (text BLOB PRIMARY KEY, checksum INT, vector BLOB)"


def remembered(
    encoder: str, texts: Sequence[str], width: int, compute: Callable[[list[str]], Array]
) -> Array:
    """Return the texts' features, and compute only those that are not stored.

    `encoder` is a digest of all that decides the features. Of a text, only its digest is stored.
    """
    keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
    known: dict[str, bytes] = {}
    with _unless_broken(), _opened(encoder) as store:
        for text, key in keys.items():
            row = store.execute("SELECT checksum, vector FROM features WHERE text = ?", [key])
            for checksum, vector in row:
                if zlib.crc32(key + vector) == checksum:
                    known[text] = vector
    new = [text for text in keys if text not in known]
    if new:
        known |= {text: vector.tobytes() for text, vector in zip(new, compute(new), strict=True)}
        rows = ((keys[text], zlib.crc32(keys[text] + known[text]), known[text]) for text in new)
        with _unless_broken(), _opened(encoder) as store:
            store.executemany("REPLACE INTO features VALUES (?, ?, ?)", rows)
    vectors = bytearray().join(known[text] for text in texts)
    return np.frombuffer(vectors, np.float32).reshape(len(texts), width)


@contextmanager
def _opened(encoder: str) -> Iterator[sqlite3.Connection]:
    folder = cache_folder() / DECODED / encoder
    make_private(folder.parent)
    folder.mkdir(exist_ok=True)
    mark_used(folder, "(features of texts)")
    with closing(sqlite3.connect(folder / _FILE, timeout=60)) as store, store:
        store.execute("PRAGMA synchronous = OFF")
        store.execute(_TABLE)
        yield store


@contextmanager
def _unless_broken() -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, sqlite3.Error) as error:
        tell(
            f"The features of texts cannot be kept in {cache_folder()}, so they are computed for "
            f"each use: {error}. `fedmeadow cache prune --all` empties that folder."
        )
