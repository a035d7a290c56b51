"""Every random draw is derived from the seed and its purpose, so no generator has to be saved."""

import hashlib
import json
from collections.abc import Callable
from json.encoder import encode_basestring_ascii

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a seed of 63 bits that depends only on the run's seed and the purpose."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def seeds_by_name(seed: int, *purpose: str | int) -> Callable[[str], int]:
    """Return a function of `name` that equals `derive_seed(seed, *purpose, name)`.

    It is several times as fast, which matters for thousands of names.
    """
    start = json.dumps([seed, *purpose])[:-1]

    def derive(name: str) -> int:
        digest = hashlib.sha256(f"{start}, {encode_basestring_ascii(name)}]".encode()).digest()
        return int.from_bytes(digest[:8]) >> 1

    return derive


def derive_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a NumPy generator that depends only on the run's seed and the purpose."""
    return np.random.default_rng(derive_seed(seed, *purpose))
