"""The union of the clients' sets of texts, from a sum of arrays that hides who holds which.

The arrays are an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). Each text is
added to four slots. In the total, a slot that has only one text gives it back, and taking that
text out of its other slots frees more.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from fedmeadow.common.arrays import Array

MOST_WORDS = 1024  # of one text
_WORD = np.dtype("<u4")
_HASHES = 4
_SPARE_SLOTS = 128  # in each quarter, so that two texts hardly ever share all their slots
_MOST_ENTRIES = 1 << 25


def count_by_length(texts: Iterable[str]) -> Array:
    """Return how many texts take each number of words. The table is sized by the total of that."""
    return np.bincount([_length(text) for text in texts], minlength=MOST_WORDS).astype(np.float64)


class UnionTable(BaseModel, frozen=True):
    """The shape of a table. A slot holds a number of texts, and the sums of their words.

    Attributes:
        quarter: The slots among which each of the four hashes chooses.
        words: The length to which every text is padded.
        salt: It changes the hashes, so that a table which fails by chance does so only once.
    """

    quarter: int = Field(gt=0)
    words: int = Field(gt=0, lt=MOST_WORDS)
    salt: str

    @model_validator(mode="after")
    def _fits_memory(self) -> Self:
        if math.prod(self.shape) > _MOST_ENTRIES:
            raise ValueError("there are too many names, or too long ones")
        return self

    @classmethod
    def holding(cls, by_length: Array, salt: str) -> Self:
        """Return a table with room for all clients' texts, given their `count_by_length`."""
        longest = int(np.flatnonzero(by_length).max(initial=1))
        return cls(quarter=int(by_length.sum()) // 2 + _SPARE_SLOTS, words=longest, salt=salt)

    @property
    def shape(self) -> tuple[int, int]:
        """That of its array."""
        return _HASHES * self.quarter, 2 + self.words

    def encode(self, texts: Iterable[str]) -> Array:
        """Return one client's table."""
        table = np.zeros(self.shape)
        for text in texts:
            slots, entry = self._entry(text.encode().ljust(self.words * _WORD.itemsize))
            table[slots] += entry
        return table

    def decode(self, total: Array) -> Counter[str]:
        """Return each text in a sum of tables, with the number of clients that hold it.

        Raises:
            ValueError: If something is left that no text explains.
        """
        table = np.rint(total).astype(np.int64)
        holders = Counter[str]()
        waiting = np.flatnonzero(table[:, 0]).tolist()
        while waiting:
            slot = waiting.pop()
            count = int(table[slot, 0])
            if count <= 0:
                continue
            padded = (table[slot, 2:] // count).astype(_WORD).tobytes()
            slots, entry = self._entry(padded)
            if slot in slots and np.array_equal(table[slot], count * entry):
                text = padded.decode().rstrip(" ")
                if text in holders:
                    break
                holders[text] = count
                table[slots] -= count * entry
                waiting += slots
        if table.any():
            raise ValueError("its names cannot be told apart")
        return holders

    def _entry(self, padded: bytes) -> tuple[list[int], Array]:
        """Return a text's slots, and what it adds to each: a one, a checksum and its words."""
        digest = hashlib.sha256(self.salt.encode() + padded).digest()
        checksum, *hashes = np.frombuffer(digest, _WORD)[: 1 + _HASHES].tolist()
        slots = [part * self.quarter + number % self.quarter for part, number in enumerate(hashes)]
        return slots, np.array([1, checksum, *np.frombuffer(padded, _WORD).tolist()], np.int64)


def _length(text: str) -> int:
    return math.ceil(len(text.encode()) / _WORD.itemsize)
