"""`patchnet`: two layers of whitened k-means filters, after Coates, Lee and Ng (2011)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.modalities.fitted import Dictionary, FittedBackbone
from fedmeadow.common.modalities.images.spec import ImageSpec

_FILTERS = (64, 256)
_CELLS = (3, 2)  # a side, over which each layer's responses are pooled
_KEPT = 128  # directions of a patch
_WINDOW = 3  # over which the first layer's responses are averaged for the second
_SECOND_SIDE = 3
_THRESHOLD = 0.5  # deviations of a response
_SMALL_IMAGE = 24  # below it, patches are smaller and the second layer has no stride
_ROOT_FLOOR = 1e-6  # a root has no gradient at zero


class PatchNet(FittedBackbone):
    """The head reads both layers. The second sees the size of the first's responses."""

    cpu_chunk = 32

    def __init__(self, spec: ImageSpec, outputs: int) -> None:
        super().__init__()
        is_small = spec.image_size < _SMALL_IMAGE
        self.side = 3 if is_small else 4
        self.stride = 1 if is_small else 2
        first, second = _FILTERS
        self.first = Dictionary(spec.channels, self.side, _KEPT, first, 0.01, normalises=False)
        self.second = Dictionary(first, _SECOND_SIDE, _KEPT, second, 1.0, normalises=True)
        positions = spec.image_size - self.side + 1
        pooled = (positions - _WINDOW) // self.stride + 1
        self.first_cells = _Cells(positions, _CELLS[0])
        self.second_cells = _Cells(pooled - _SECOND_SIDE + 1, _CELLS[1])
        features = sum(2 * count * cells**2 for count, cells in zip(_FILTERS, _CELLS, strict=True))
        self.fc: nn.Module = nn.Linear(features, outputs)

    def forward(self, images: Tensor) -> Tensor:
        """Return the outputs. Once the head is taken off, they are the features."""
        first = self.first(images)
        second = self.second(self._sizes(first))
        features = torch.cat([self.first_cells(first), self.second_cells(second)], 1)
        outputs: Tensor = self.fc(features)
        return outputs

    @property
    def dictionaries(self) -> Sequence[Dictionary]:
        return self.first, self.second

    def patches(self, layer: int, inputs: Tensor, keys: Tensor) -> Tensor:
        if layer == 0:
            return _crops(inputs, self.side, keys)
        # Only the pixels that one patch of the second layer sees pass through the first.
        reach = self.side + _WINDOW - 1 + self.stride * (_SECOND_SIDE - 1)
        return self._sizes(self.first(_crops(inputs, reach, keys)))

    def _sizes(self, responses: Tensor) -> Tensor:
        return _root(F.avg_pool2d(responses.abs(), _WINDOW, self.stride))


class _Cells(nn.Module):
    """Pools the strong responses of each sign over a few cells that overlap."""

    weights: Tensor

    def __init__(self, positions: int, cells: int) -> None:
        super().__init__()
        places = (cells * (torch.arange(positions) + 0.5) / positions - 0.5).clamp(0, cells - 1)
        along_a_side = (1 - (places - torch.arange(cells)[:, None]).abs()).clamp(min=0)
        along_a_side /= along_a_side.sum(1, keepdim=True)
        self.register_buffer("weights", torch.kron(along_a_side, along_a_side), persistent=False)

    def forward(self, responses: Tensor) -> Tensor:
        by_position = responses.permute(0, 2, 3, 1).flatten(1, 2)
        above = self.weights @ (by_position - _THRESHOLD).relu_()
        below = self.weights @ (-_THRESHOLD - by_position).relu_()
        return _root(torch.cat([above, below], 1).flatten(1))


def _root(values: Tensor) -> Tensor:
    return (values + _ROOT_FLOOR).sqrt()


def _crops(images: Tensor, side: int, keys: Tensor) -> Tensor:
    """Return a square of each image for each of its keys."""
    positions = images.shape[2] - side + 1
    squares = images.unfold(2, side, 1).unfold(3, side, 1)
    examples = torch.arange(len(images), device=images.device)[:, None]
    return squares[examples, :, keys % positions, keys // positions % positions].flatten(0, 1)
