"""A record by which `evaluate` knows the examples that a model was trained on.

It holds a hash for each, so it stays with the data: at a real site, or with the simulated ones.
"""

from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.storage import Format

_FORMAT = Format("record of training examples", 1)
TRAINED_ON_FILE = "trained-on.safetensors"
_CHANCE_MATCHES = 0.01  # of the examples may look the same to the model without being copies


def write_trained_on(folder: Path, pool: Pool, rows: Array) -> None:
    """Record those of these examples that no other would equal by chance."""
    hashes = pool.pooled.hashes()[rows]
    if not _tell_apart(hashes, len(rows)):
        portions = pool.portions + pool.validation_portions
        fingerprints = np.concatenate([portion.stored.fingerprints for portion in portions])[rows]
        hashes = hashes[fingerprints != 0]
        if not _tell_apart(hashes, len(np.unique(fingerprints[fingerprints != 0]))):
            hashes = hashes[:0]  # the model reads too little of them
    _FORMAT.write(folder / TRAINED_ON_FILE, {"hashes": np.unique(hashes)}, {}, private=True)


def _tell_apart(hashes: Array, examples: int) -> bool:
    return len(np.unique(hashes)) >= (1 - _CHANCE_MATCHES) * examples


def read_trained_on(folder: Path) -> Array | None:
    """Return the hashes in a site's folder, or in one of those of a simulation's clients."""
    files = [*folder.glob(TRAINED_ON_FILE), *folder.glob(f"*/{TRAINED_ON_FILE}")]
    return _FORMAT.read(files[0])[0]["hashes"] if files else None


def are_trained_on(pool: Pool, hashes: Array) -> Array:
    """Return a mask of the pool's rows that are recorded, or share a group with one that is."""
    is_recorded = np.isin(pool.pooled.hashes(), hashes)
    return np.asarray(np.isin(pool.groups, pool.groups[is_recorded]))
