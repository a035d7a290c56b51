"""A training step recorded as CUDA graphs. Small models spend most of a step launching kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedmeadow.common.inputs.examples import Examples

_MOST_GRAPHS = 64


class Recording:
    """One graph a batch size. The first batch of a size runs as usual, and so warms it up."""

    def __init__(
        self, key: object = None, step: Callable[[Examples], Tensor] | None = None
    ) -> None:
        self.key, self.step = key, step
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Examples, Tensor]] = {}

    def __deepcopy__(self, _memo: object) -> "Recording":
        return Recording()  # a copy of a model has its weights elsewhere

    def __call__(self, batch: Examples) -> Tensor:
        """The loss is valid until the next call."""
        assert self.step is not None
        if known := self._graphs.get(batch.inputs.shape):
            graph, slot, loss = known
            slot.inputs.copy_(batch.inputs)
            slot.labels.copy_(batch.labels)
            graph.replay()
            return loss
        loss = self.step(batch)
        if len(self._graphs) < _MOST_GRAPHS:
            graph, slot = (
                torch.cuda.CUDAGraph(),
                Examples(batch.inputs.clone(), batch.labels.clone()),
            )
            # They never run at once, so they share their memory.
            pool = next((other.pool() for other, _, _ in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[batch.inputs.shape] = graph, slot, self.step(slot)
        return loss
