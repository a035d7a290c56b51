"""The exact sum of `common/sums.py`, bit for bit, for tensors that stay on their device."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, nest
from fedmeadow.common.sums import BLOCK, COARSE, COARSE_WORD, FINE, FINE_WORD, ROUNDER, magnitude

Range = tuple[float, float]
_ROUNDER_BITS = int(ROUNDER.view("int64"))


@dataclass
class _Words:
    """The running sum of one tensor's differences from `origin`, in fixed point."""

    origin: Tensor  # in the terms' order in memory, as are the words
    origin_size: float
    fine: Tensor
    coarse: Tensor | None = None
    terms: int = 0


class DeviceSum:
    """A sum of weighted differences between named tensors, which `ExactSum` can merge."""

    def __init__(self) -> None:
        self._words: dict[str, _Words] = {}

    @staticmethod
    def ranges(tensors: Mapping[str, Tensor]) -> dict[str, Range]:
        """Return each tensor's least and greatest entry, with one wait for the device."""
        filled = {
            name: _flat(_summable(tensor)) for name, tensor in tensors.items() if tensor.numel()
        }
        ends = [torch.stack(tensor.aminmax()).double() for tensor in filled.values()]
        found = dict(zip(filled, torch.stack(ends).tolist() if ends else [], strict=True))
        return {name: tuple(found.get(name, (0.0, 0.0))) for name in tensors}

    def add(self, name: str, term: Tensor, origin: Array, weight: float, span: Range) -> None:
        """Add `weight * (term - origin)`, which the caller has checked. `span` is its range."""
        term = _summable(term)
        if name not in self._words:
            start = torch.empty_like(term).copy_(torch.tensor(origin))
            fine = torch.zeros_like(term, dtype=torch.int64)
            self._words[name] = _Words(start, magnitude(origin), fine)
        words = self._words[name]
        if term.stride() != words.origin.stride():
            term = torch.empty_like(words.origin).copy_(term)
        may_carry = (max(span[1], -span[0]) + words.origin_size) * weight >= COARSE / 2
        flat = _flat(term)
        start = _flat(words.origin)
        fine = _flat(words.fine)
        size = BLOCK if term.is_cpu else max(len(flat), 1)
        for at in range(0, len(flat), size):
            block = slice(at, at + size)
            scaled = flat[block].to(torch.float64, copy=True)
            scaled.sub_(start[block].double()).mul_(weight * FINE)
            if may_carry and float(torch.stack(scaled.aminmax()).abs().max()) >= COARSE * FINE:
                carry = (scaled / (COARSE * FINE)).trunc()
                scaled.sub_(carry * (COARSE * FINE))
                if words.coarse is None:
                    words.coarse = torch.zeros_like(words.fine)
                _flat(words.coarse)[block].add_(carry.long())
            # The rounder's own bits are taken off once, at the end. Until then the word may wrap.
            fine[block].add_(scaled.add_(float(ROUNDER)).view(torch.int64))
        words.terms += 1

    def words(self) -> Arrays:
        """Empty the sum, and return its state in the form that `ExactSum.merge` takes."""
        fine = {}
        coarse = {}
        while self._words:
            name, words = self._words.popitem()
            excess = (words.terms * _ROUNDER_BITS + 2**63) % 2**64 - 2**63
            fine[name] = words.fine.sub_(excess).cpu().contiguous().numpy()
            if words.coarse is not None:
                coarse[name] = words.coarse.cpu().contiguous().numpy()
        return nest(FINE_WORD, dict(reversed(fine.items()))) | nest(COARSE_WORD, coarse)


def _summable(tensor: Tensor) -> Tensor:
    """Return the tensor as a dense one, on a device that has float64."""
    tensor = tensor.detach().cpu() if tensor.is_mps else tensor.detach()
    channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor if channels_last else tensor.contiguous()


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))
