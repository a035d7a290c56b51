"""A training step recorded as CUDA graphs. Small models spend most of a step launching kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedmeadow.common.inputs.examples import Values

_MOST_GRAPHS = 64


class Recording:
    """One graph a batch size. The first batch of a size runs as usual, and so warms it up."""

    def __init__(self, key: object, step: Callable[[Values, Tensor], Tensor]) -> None:
        self.key, self.step = key, step
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Tensor]] = {}

    def __deepcopy__(self, _memo: object) -> None:
        return None  # a copy of a model has its weights elsewhere

    def __call__(self, inputs: Values, labels: Tensor) -> Tensor:
        """The loss is valid until the next call."""
        if not isinstance(inputs, Tensor):
            return self.step(inputs, labels)
        if known := self._graphs.get(inputs.shape):
            graph, own_inputs, own_labels, loss = known
            own_inputs.copy_(inputs)
            own_labels.copy_(labels)
            graph.replay()
            return loss
        loss = self.step(inputs, labels)
        if len(self._graphs) < _MOST_GRAPHS:
            graph, own = torch.cuda.CUDAGraph(), (inputs.clone(), labels.clone())
            # They never run at once, so they share their memory.
            pool = next((other.pool() for other, *_ in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[inputs.shape] = graph, *own, self.step(*own)
        return loss
