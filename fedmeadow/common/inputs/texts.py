"""Texts, stored as their UTF-8 bytes, padded with zeros: uint8 of shape (N, longest).

The tokenizer is a part of the model, so a site can hold its examples before it has one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedmeadow.common.arrays import Array
from fedmeadow.common.inputs.kind import Inputs

MOST_BYTES = 4096  # of a text; about a thousand English tokens


class Texts(Inputs):
    def preprocessing(self) -> nn.Module:
        return nn.Identity()

    def probes(self) -> Tensor:
        return torch.from_numpy(pack_texts(["", "A few words.", "1 2 3, and ?"]))


def pack_texts(texts: Sequence[str], width: int = 0) -> Array:
    """`width` is by default that of the longest, up to the limit."""
    encoded = [text.encode(errors="replace") for text in texts]
    width = width or min(max([1, *map(len, encoded)]), MOST_BYTES)
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(len(texts), width)


def unpack_texts(packed: Tensor) -> list[str]:
    """A letter that the limit has cut in two is dropped."""
    rows = np.ascontiguousarray(packed.cpu().numpy())
    return [row.decode(errors="ignore") for row in rows.view(f"S{rows.shape[1]}")[:, 0].tolist()]
