"""The exact sum of `sums.py`, bit for bit, of tensors that stay where they are."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, nest
from fedmeadow.common.sums import BLOCK, COARSE, FINE, ROUNDER, WORDS, magnitude

Range = tuple[float, float]
_ROUNDER_BITS = int(ROUNDER.view("int64"))


@dataclass
class _Words:
    origin: Tensor  # in the terms' order in memory, as are the words
    origin_size: float
    fine: Tensor
    coarse: Tensor | None = None
    terms: int = 0


class DeviceSum:
    def __init__(self) -> None:
        self._words: dict[str, _Words] = {}

    @staticmethod
    def ranges(tensors: Mapping[str, Tensor]) -> dict[str, Range]:
        """The least and the greatest entry of each, with one wait for the device."""
        filled = {name: _flat(_summable(one)) for name, one in tensors.items() if one.numel()}
        ends = [torch.stack(one.aminmax()).double() for one in filled.values()]
        found = dict(zip(filled, torch.stack(ends).tolist() if ends else [], strict=True))
        return {name: tuple(found.get(name, (0.0, 0.0))) for name in tensors}

    def add(self, name: str, term: Tensor, origin: Array, weight: float, span: Range) -> None:
        """Add `weight * (term - origin)`, which the caller has checked. `span` is its range."""
        term = _summable(term)
        if name not in self._words:
            start = torch.empty_like(term).copy_(torch.tensor(origin))
            fine = torch.zeros_like(term, dtype=torch.int64)
            self._words[name] = _Words(start, magnitude(origin), fine)
        own = self._words[name]
        if term.stride() != own.origin.stride():
            term = torch.empty_like(own.origin).copy_(term)
        may_carry = (max(span[1], -span[0]) + own.origin_size) * weight >= COARSE / 2
        flat, start, fine = map(_flat, (term, own.origin, own.fine))
        size = BLOCK if term.is_cpu else max(len(flat), 1)
        for block in (slice(at, at + size) for at in range(0, len(flat), size)):
            scaled = flat[block].to(torch.float64, copy=True)
            scaled.sub_(start[block].double()).mul_(weight * FINE)
            if may_carry and float(torch.stack(scaled.aminmax()).abs().max()) >= COARSE * FINE:
                carry = (scaled / (COARSE * FINE)).trunc()
                scaled.sub_(carry * (COARSE * FINE))
                own.coarse = torch.zeros_like(own.fine) if own.coarse is None else own.coarse
                _flat(own.coarse)[block].add_(carry.long())
            # The rounder's own bits are taken off once, at the end. Until then the word may wrap.
            fine[block].add_(scaled.add_(float(ROUNDER)).view(torch.int64))
        own.terms += 1

    def words(self) -> Arrays:
        """For `ExactSum.merge`. The sum is empty afterwards."""
        fine = {}
        coarse = {}
        while self._words:
            name, own = self._words.popitem()
            excess = (own.terms * _ROUNDER_BITS + 2**63) % 2**64 - 2**63
            fine[name] = own.fine.sub_(excess).cpu().contiguous().numpy()
            if own.coarse is not None:
                coarse[name] = own.coarse.cpu().contiguous().numpy()
        return nest(WORDS[0], dict(reversed(fine.items()))) | nest(WORDS[1], coarse)


def _summable(tensor: Tensor) -> Tensor:
    """Dense, and on a device that has float64."""
    tensor = tensor.detach().cpu() if tensor.is_mps else tensor.detach()
    last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor if last else tensor.contiguous()


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))
