"""The models of one pack's clients, who mostly start from the same weights."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedmeadow.client.worker import Worker
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import OFFSET, Classifier


@dataclass(frozen=True)
class _Held:
    """A model, and the tensors that it had when it last took a pack's weights."""

    model: Classifier
    tensors: dict[str, Tensor]

    def take(self, start: dict[str, Tensor]) -> bool:
        """Copy `start` into the model, unless that no longer has its form. Say whether it did."""
        self.model.offset = self.tensors.get(OFFSET)  # which undoes a mask
        now = self.model.state_dict(keep_vars=True)
        # A method may have given it another head.
        is_intact = list(map(id, now.values())) == list(map(id, self.tensors.values()))
        if not (is_intact and _is_plain(self.model) and _shapes(now) == _shapes(start)):
            return False
        with torch.no_grad():
            torch._foreach_copy_(list(now.values()), list(start.values()))
        return True


# The models of further slots outlast a pack, so that their recorded steps do.
_twins: WeakKeyDictionary[Worker, dict[tuple[str, int], _Held]] = WeakKeyDictionary()


class PackModels:
    """The weights reach the device once. Later clients get them by a copy on the device."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._twins = _twins.setdefault(worker, {})
        self._first: dict[tuple[str, int], _Held] = {}
        self._arrays: Arrays | None = None
        self._start: dict[str, Tensor] = {}  # those arrays, on the device

    def model(self, slot: int, variant: str, arrays: Arrays) -> Classifier:
        """Return a model that holds `arrays`. Clients that train at once have different slots."""
        if not arrays:
            return self._worker.model(variant, arrays)
        if arrays is not self._arrays:
            self._arrays = arrays
            self._start = {}
        known = self._twins if slot else self._first
        held = known.get((variant, slot))
        if held and self._start and held.take(self._start):
            return held.model
        if slot:
            model = (held.model if held else self._worker.blank_model(variant)).adopt(arrays)
        else:
            model = self._worker.model(variant, arrays)
        tensors = model.state_dict(keep_vars=True)
        known[variant, slot] = _Held(model, tensors)
        if _is_plain(model) and not self._start:
            self._start = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        return model


def _shapes(tensors: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
    return [(name, tensor.shape) for name, tensor in tensors.items()]


def _is_plain(model: Classifier) -> bool:
    """Say whether it has a linear head. `adopt` makes any other anew, with nothing frozen."""
    return type(model.head) is torch.nn.Linear
