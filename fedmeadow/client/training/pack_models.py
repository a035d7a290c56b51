"""The models of one pack's clients, who mostly start from the same weights."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedmeadow.client.worker import Worker
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import OFFSET, Classifier

_twins: WeakKeyDictionary[Worker, dict[tuple[str, int], Classifier]] = WeakKeyDictionary()


class PackModels:
    """The weights reach the device once. Later clients get them by a copy on the device."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._arrays: Arrays | None = None
        self._saved: dict[str, Tensor] = {}
        self._held: dict[int, tuple[Classifier, dict[str, Tensor]]] = {}  # by slot

    def model(self, slot: int, variant: str, arrays: Arrays) -> Classifier:
        """Return a model that holds `arrays`. Clients that train at once have different slots."""
        if not arrays:
            return self._worker.model(variant, arrays)
        if arrays is not self._arrays:
            self._arrays = arrays
            self._saved = {}
            self._held = {}
        if slot in self._held:
            model, held = self._held[slot]
            model.offset = held.get(OFFSET)  # which undoes a mask
            tensors = list(held.values())
            now = model.state_dict(keep_vars=True)
            # A method may have given it another head.
            if list(map(id, now.values())) == list(map(id, tensors)) and _is_plain(model):
                with torch.no_grad():
                    torch._foreach_copy_(tensors, list(self._saved.values()))
                return model
        model = (
            self._twin(slot, variant).adopt(arrays) if slot else self._worker.model(variant, arrays)
        )
        state = model.state_dict(keep_vars=True)
        if _is_plain(model):
            self._saved = self._saved or {
                name: tensor.detach().clone() for name, tensor in state.items()
            }
            self._held[slot] = model, state
        return model

    def _twin(self, slot: int, variant: str) -> Classifier:
        twins = _twins.setdefault(self._worker, {})
        if (variant, slot) not in twins:
            twins[variant, slot] = self._worker.model(variant, {})
        return twins[variant, slot]


def _is_plain(model: Classifier) -> bool:
    """Say whether it has a linear head. `adopt` makes any other anew, with nothing frozen."""
    return type(model.head) is torch.nn.Linear
