"""Layers and backbones that are fitted from sums over the inputs, with no gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_NORM_FLOOR = 0.1  # of a whitened patch's squared length, whose mean is 1
_SHORTEST_PIECE = 1e-6


class Dictionary(nn.Module):
    """A convolution that whitens each patch, and gives its response to each of some filters.

    Args:
        channels: Those of its input.
        side: That of a patch.
        kept: The most directions that whitening keeps.
        filters: The number of its outputs.
        damping: This times the mean variance is added to each variance before whitening.
        normalises: Whether a whitened patch is scaled to nearly unit length.
    """

    def __init__(
        self, channels: int, side: int, kept: int, filters: int, damping: float, normalises: bool
    ) -> None:
        super().__init__()
        self.whitening = nn.Conv2d(channels, min(kept, channels * side**2), side)
        self.filters = nn.Conv2d(self.whitening.out_channels, filters, 1, bias=False)
        self.damping = damping
        self.normalises = normalises

    def whitened(self, maps: Tensor) -> Tensor:
        """Return the patches as the filters see them."""
        patches: Tensor = self.whitening(maps)
        if self.normalises:
            return patches * (patches.square().sum(1, keepdim=True) + _NORM_FLOOR).rsqrt()
        return patches

    def forward(self, maps: Tensor) -> Tensor:
        """Return each filter's response at each position."""
        responses: Tensor = self.filters(self.whitened(maps))
        return responses


class FittedBackbone(nn.Module):
    """A network of `Dictionary` layers, which the step `patches` fits one after another."""

    @property
    def dictionaries(self) -> Sequence[Dictionary]:
        """Its layers, from the first."""
        raise NotImplementedError

    def patches(self, layer: int, inputs: Tensor, keys: Tensor) -> Tensor:
        """Return a patch of one layer's input for each key, as (N * K, channels, side, side).

        Args:
            layer: The layer's place among the `dictionaries`.
            inputs: N inputs, after preprocessing.
            keys: K whole numbers for each input, which choose the patches' positions.
        """
        raise NotImplementedError


class PiecewiseLinear(nn.Module):
    """Cuts numbers into pieces, each of which rises from 0 to 1 between two knots.

    The step `pieces` places the knots. Until then they are spread evenly over two deviations to
    each side of the mean, which is a declared column's range.

    Args:
        places: Those of the numbers among the inputs.
        pieces: How many each number gets.
    """

    places: Tensor

    def __init__(self, places: Sequence[int], pieces: int) -> None:
        super().__init__()
        self.register_buffer("places", torch.tensor(places, dtype=torch.int64), persistent=False)
        knots = torch.linspace(-2, 2, pieces + 1).repeat(len(places), 1)
        self.knots = nn.Parameter(knots, requires_grad=False)

    def numbers(self, inputs: Tensor) -> Tensor:
        """Return the inputs that it cuts."""
        return inputs.index_select(1, self.places)

    def used(self) -> Tensor:
        """Return how many of each number's pieces have any length, and at least 1."""
        return (self._lengths() > 0).float().sum(1).clamp(min=1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the pieces as (N, numbers, pieces). One without length is always 0."""
        lengths = self._lengths()
        beyond = self.numbers(inputs)[:, :, None] - self.knots[:, :-1]
        return beyond.clamp(min=0).minimum(lengths) / lengths.clamp(min=_SHORTEST_PIECE)

    def _lengths(self) -> Tensor:
        return self.knots[:, 1:] - self.knots[:, :-1]
