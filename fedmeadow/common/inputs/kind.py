"""What a kind of data must say, so that models, training and methods need not know the kind."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fedmeadow.common.config.data_table import Augmentation


class Inputs(ABC):
    """One kind of data, in the shape that a model's spec gives it."""

    chunk = 1024  # examples in one forward pass of an evaluation

    @abstractmethod
    def preprocessing(self) -> nn.Module:
        """From examples as they are stored to what the backbone takes. It learns nothing."""

    @abstractmethod
    def probes(self) -> Tensor:
        """A few made-up examples as they are stored, for whoever has no data."""

    def draw_augmentation(
        self, policy: Augmentation, count: int, generator: torch.Generator
    ) -> Tensor:
        """A row of random choices for each example. Drawn apart, so that a step draws nothing."""
        return torch.zeros(count, 0)

    def augment(self, policy: Augmentation, batch: Tensor, draws: Tensor) -> Tensor:
        return batch


class Features(Inputs):
    """Vectors that a backbone has made, on which a head trains alone."""

    def preprocessing(self) -> nn.Module:
        return nn.Identity()

    def probes(self) -> Tensor:
        raise TypeError("a head alone does not know its features")
