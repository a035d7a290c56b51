"""A backbone whose layers are fitted from sums over patches of the inputs, with no gradient."""

from collections.abc import Sequence

from torch import Tensor, nn

_NORM_FLOOR = 0.1  # of a whitened patch's squared length, whose mean is 1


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
