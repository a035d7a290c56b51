"""What the parts that only measure share."""

from copy import deepcopy

import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.strategies.contract.composition import policy_of, trains_alone
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local


class Instrument(Part):
    measures_only = True

    def objects_to(self, other: Part) -> str | None:
        return "clients that train alone leave no model to measure" if trains_alone(other) else None

    @property
    def spec(self) -> ModelSpec:
        """The run's own model, which is the one measured."""
        policy = policy_of(self.companions)
        return policy.variants[0] if policy else self.federation.spec


def some_rows(local: Local, count: int) -> Tensor:
    """Return the places of up to `count` training examples, the same in every query."""
    generator = torch.Generator().manual_seed(local.plan.seed)
    return torch.randperm(len(local.examples), generator=generator)[:count]


def some_examples(local: Local, count: int) -> tuple[Tensor, Tensor]:
    """Return the unaugmented inputs and the labels of `some_rows`."""
    return local.examples.take(some_rows(local, count))


def twin(model: Classifier, arrays: Arrays) -> Classifier:
    return deepcopy(model).adopt(arrays).eval()
