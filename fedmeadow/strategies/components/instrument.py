"""What the parts that only measure share."""

from copy import deepcopy

import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.strategies.contract.views import Local


def some_rows(local: Local, count: int) -> Tensor:
    """Return the places of up to `count` training examples, the same in every query."""
    generator = torch.Generator().manual_seed(local.plan.seed)
    return torch.randperm(len(local.examples), generator=generator)[:count]


def some_examples(local: Local, count: int) -> tuple[Tensor, Tensor]:
    """Return the unaugmented inputs and the labels of `some_rows`."""
    return local.examples.take(some_rows(local, count))


def twin(model: Classifier, arrays: Arrays) -> Classifier:
    """Return a copy of the model with these weights, in evaluation mode."""
    return deepcopy(model).adopt(arrays).eval()
