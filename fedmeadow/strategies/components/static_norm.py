"""BatchNorm statistics of a finished model, pooled from sums that clients return."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.config.data_table import LARGEST_IMAGE_SIZE
from fedmeadow.common.models.classifier import Classifier, to_arrays, to_tensors
from fedmeadow.common.models.modes import batch_norms, batch_statistics
from fedmeadow.strategies.contract.views import Clients, Local

STATISTICS = "BatchNorm statistics"  # the question that `norm_sums` answers
_MEAN = ".running_mean"
_MOST_PLACES = LARGEST_IMAGE_SIZE**2


def norm_sums(local: Local) -> Arrays:
    """Return `sums_over` all of a client's examples."""
    examples = local.examples
    # Shuffled as in training: a batch of one class would normalise the class away.
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))
    count = max(len(examples) // max(local.plan.settings.batch_size, 2), 1)
    # One example has no batch statistics.
    batches = order.tensor_split(count) if len(examples) > 1 else ()
    return sums_over(local.model, (examples.take(rows)[0] for rows in batches))


@torch.no_grad()
def sums_over(model: Classifier, batches: Iterable[Any]) -> Arrays:
    """Return the count, the sum and the sum of squares of each BatchNorm's input, by channel."""
    norms = {name: norm for name, norm in batch_norms(model).items() if norm.track_running_stats}
    device = next(model.parameters()).device
    wide = torch.float32 if device.type == "mps" else torch.float64
    sums = {
        name: torch.zeros(3, norm.num_features, dtype=wide, device=device)
        for name, norm in norms.items()
    }

    def record(name: str, norm: nn.Module, inputs: tuple[Tensor], _output: Tensor) -> None:
        count = inputs[0].numel() // inputs[0].shape[1]
        mean, variance = (norm.get_buffer(f"running_{k}").to(wide) for k in ("mean", "var"))
        sums[name][0] += count
        sums[name][1] += count * mean
        sums[name][2] += (count - 1) * variance + count * mean**2

    with batch_statistics(model), ExitStack() as hooks:
        for name, norm in norms.items():
            hooks.enter_context(norm.register_forward_hook(partial(record, name)))
        for batch in batches:
            model.features(batch)
    return to_arrays(sums)


def check_norm_sums(sums: Arrays, examples: float) -> None:
    """Raise ValueError unless so many examples could have these `norm_sums`."""
    for name, (count, total, squares) in sums.items():
        places = np.round(count[0] / examples)  # at which the layer sees one example
        if not (0 <= places <= _MOST_PLACES and np.allclose(count, places * examples, atol=0)):
            raise ValueError(f"its count for '{name}' does not fit the examples it announced")
        if (total**2 > count * squares * (1 + 1e-4) + 1e-6).any() or (squares < 0).any():
            raise ValueError(f"its sums for '{name}' have a negative variance")


def use_own_statistics(local: Local) -> None:
    """Fit BatchNorm to this client's data. A slice arrives with the mean of all widths."""
    if batch_norms(local.model):
        local.model.load_state_dict(to_tensors(_statistics(norm_sums(local))), strict=False)


def with_pooled_statistics(
    model: Arrays, clients: Clients, given: Arrays | None = None, secure: bool = False
) -> Arrays:
    """Return the model with BatchNorm statistics from all clients' examples."""
    expected: Shapes = {
        name.removesuffix(_MEAN): (3, *array.shape)
        for name, array in model.items()
        if name.endswith(_MEAN)
    }
    totals = clients.total(STATISTICS, model, expected, given or {}, secure) if expected else {}
    return model | _statistics(totals)


def _statistics(totals: Arrays) -> Arrays:
    pooled = {}
    for name, (count, total, squares) in totals.items():
        if count.min() > 1:
            variance = (squares - total**2 / count).clip(min=0) / (count - 1)
            pooled[name + _MEAN] = (total / count).astype(np.float32)
            pooled[f"{name}.running_var"] = variance.astype(np.float32)
    return pooled
