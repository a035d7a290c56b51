"""The exact sum of `common/sums.py`, bit for bit, for tensors that stay on their device.

Each client's tensors are copied into one flat row, so that a few operators serve many clients.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays, nest
from fedmeadow.common.device import CPU, send
from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.common.sums import BLOCK, COARSE, COARSE_WORD, FINE, FINE_WORD, ROUNDER, magnitude

Ranges = dict[str, tuple[float, float]]  # each tensor's least and greatest entry

_ROUNDER_BITS = int(ROUNDER.view("int64"))
_BLOCK_ON_GPU = 1 << 24


class Rows:
    """A table on a device, each of whose rows holds one client's named tensors, end to end.

    Args:
        like: Tensors with the shapes, and the order in memory, of those that it will take.
        count: The rows that it has room for.
        dtype: A type that holds all their values exactly.
    """

    def __init__(self, like: Mapping[str, Tensor], count: int, dtype: torch.dtype) -> None:
        device = next((tensor.device for tensor in like.values()), CPU)
        self.device = CPU if device.type == "mps" else device  # which has no float64
        self._forms = {name: (tensor.shape, _strides(tensor)) for name, tensor in like.items()}
        ends = list(accumulate((tensor.numel() for tensor in like.values()), initial=0))
        self.columns = dict(zip(like, map(slice, ends, ends[1:]), strict=True))
        self.table = torch.empty((count, ends[-1]), dtype=dtype, device=self.device)

    def put(self, row: int, tensors: Mapping[str, Tensor]) -> None:
        """Copy these tensors into a row."""
        places = self.views(self.table[row])
        if places:
            torch._foreach_copy_(list(places.values()), [tensors[name] for name in places])

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return the tensors that a row stands for, or anything else with a row's length."""
        start = int(flat.storage_offset())
        return {
            name: flat.as_strided(shape, strides, start + self.columns[name].start)
            for name, (shape, strides) in self._forms.items()
        }

    def ranges(self, count: int) -> list[Ranges]:
        """Return the ranges in each of the first rows, with one wait for the device."""
        filled = {name: at for name, at in self.columns.items() if at.stop > at.start}
        parts = [self.table[:count, at] for at in filled.values()]
        ends = [end for part in parts for end in (part.amin(1), part.amax(1))]
        rows = torch.stack(ends, dim=1).tolist() if ends else [[]] * count
        return [
            dict.fromkeys(self.columns, (0.0, 0.0))
            | dict(zip(filled, zip(row[::2], row[1::2], strict=True), strict=True))
            for row in rows
        ]


class DeviceSum:
    """A sum of weighted differences from `origin`, which `ExactSum` can merge.

    Attributes:
        rows: The terms wait here, until `add` takes them.
    """

    def __init__(self, like: Mapping[str, Tensor], origin: Arrays, count: int) -> None:
        is_wide = any(tensor.dtype == torch.float64 for tensor in like.values())
        self.rows = Rows(like, count, torch.float64 if is_wide else torch.float32)
        self._origin = torch.empty_like(self.rows.table[0], dtype=torch.float64)
        for name, place in self.rows.views(self._origin).items():
            writable = np.require(origin[name], None, ["C", "W"])
            place.copy_(send(torch.from_numpy(writable), place.device))
        self._origin_size = max((magnitude(origin[name]) for name in like), default=0.0)
        self._fine = torch.zeros_like(self._origin, dtype=torch.int64)
        self._coarse: Tensor | None = None
        self._terms = 0

    def add(self, weights: Sequence[float], size: float) -> None:
        """Add `weight * (row - origin)` for the first rows, which the caller has checked.

        A row of weight 0 may hold anything. No entry of another row is larger than `size`.
        """
        table = self.rows.table[: len(weights)]
        for row in np.flatnonzero(np.equal(weights, 0)).tolist():
            table[row].zero_()
        scales = send(torch.tensor(weights, dtype=torch.float64)[:, None] * FINE, table.device)
        may_carry = (size + self._origin_size) * max(weights) >= COARSE / 2
        width = max((BLOCK if table.is_cpu else _BLOCK_ON_GPU) // len(table), 1)
        for at in range(0, table.shape[1], width):
            block = slice(at, at + width)
            scaled = table[:, block].to(torch.float64, copy=True)
            scaled.sub_(self._origin[block]).mul_(scales)
            if may_carry and float(torch.stack(scaled.aminmax()).abs().max()) >= COARSE * FINE:
                self._carry(scaled, block)
            # The rounder's own bits are taken off once, at the end. Until then the word may wrap.
            whole = scaled.add_(float(ROUNDER)).view(torch.int64)
            self._fine[block].add_(whole.sum(0) if len(whole) > 1 else whole[0])
        self._terms += len(table)

    def _carry(self, scaled: Tensor, block: slice) -> None:
        carry = (scaled / (COARSE * FINE)).trunc()
        scaled.sub_(carry * (COARSE * FINE))
        if self._coarse is None:
            self._coarse = torch.zeros_like(self._fine)
        self._coarse[block].add_(carry.long().sum(0))

    def words(self) -> Arrays:
        """End the sum, and return its state in the form that `ExactSum.merge` takes."""
        excess = (self._terms * _ROUNDER_BITS + 2**63) % 2**64 - 2**63
        words = nest(FINE_WORD, self.rows.views(self._fine.sub_(excess)))
        if self._coarse is not None:
            coarse = self.rows.views(self._coarse)
            carried = torch.stack([word.any() for word in coarse.values()]).tolist()
            names = [name for name, has_carried in zip(coarse, carried, strict=True) if has_carried]
            words |= nest(COARSE_WORD, {name: coarse[name] for name in names})
        if self._fine.is_cpu:
            return {name: word.contiguous().numpy() for name, word in words.items()}
        return to_arrays(words)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of a dense copy. A GPU copies many tensors at once only if they match."""
    return torch.empty_like(tensor, device="meta").stride()
