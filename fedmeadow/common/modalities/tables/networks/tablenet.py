"""The model `tablenet`: a linear model, with fixed features for curves and for interactions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedmeadow.common.modalities.fitted import PiecewiseLinear
from fedmeadow.common.modalities.inputs import Term
from fedmeadow.common.modalities.tables.spec import Column

_PIECES = 12  # of a number, as far as `_ALL_PIECES` allows
_ALL_PIECES = 240
_FEWEST_PIECES = 2
_MOST_NUMBERS = 300  # in a wider table, the numbers get no pieces
_UNITS = 192
_COLUMNS_OF_A_UNIT = (2, 3, 4, None)  # in turn; the last reads all
_MOST_PAIRED = 24  # columns; a wider table has too many pairs
_RANK_SCALE = 12**0.5  # gives evenly spread ranks the deviation 1
_FURTHEST = 2.0  # of any other input, as a unit reads it
_CURVES = 1
_PRODUCTS = 2
_RANDOM = 3


class TableNet(nn.Module):
    """Its features are the inputs themselves, the numbers' pieces, products, and random units.

    The last two read a number's rank, so that no long tail decides them. For the product of two
    columns, a category stands for a random number.
    """

    pairs: Tensor

    def __init__(self, columns: Sequence[Column], outputs: int) -> None:
        super().__init__()
        owners = torch.repeat_interleave(torch.tensor([column.inputs for column in columns]))
        places, pieces = _cut_numbers(columns)
        self.pieces = PiecewiseLinear(places, pieces)
        self.register_buffer("pairs", _pairs(columns), persistent=False)
        paired = len(columns) if len(self.pairs) else 0
        summaries = _summaries(columns[:paired], len(owners))
        self.summaries = nn.Parameter(summaries, requires_grad=False)
        self.units = nn.Linear(len(owners), _UNITS)
        self.fc = nn.Linear(len(owners) + len(added_terms(columns)), outputs)
        for parameter in self.fc.parameters():
            nn.init.zeros_(parameter)
        with torch.no_grad():
            self.units.bias.normal_(std=0.7)
            for place, weights in enumerate(self.units.weight):
                most = _COLUMNS_OF_A_UNIT[place % len(_COLUMNS_OF_A_UNIT)]
                read = torch.randperm(len(columns))[:most]
                weights.normal_().mul_(torch.isin(owners, read) / len(read) ** 0.5)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits. A family of features has about the length 1, whatever its size."""
        features = [inputs]
        read = inputs.clamp(-_FURTHEST, _FURTHEST)
        if len(self.pieces.places):
            pieces = self.pieces(inputs)
            features.append(pieces.flatten(1) / pieces.shape[2] ** 0.5)
            ranks = (pieces.sum(2) / self.pieces.used() - 0.5) * _RANK_SCALE
            read = read.scatter(1, self.pieces.places.expand_as(ranks), ranks)
        if len(self.pairs):
            by_column = read @ self.summaries
            first, second = (by_column.index_select(1, side) for side in self.pairs.T)
            features.append(first * second / len(self.pairs) ** 0.5)
        features.append(self.units(read).abs() / _UNITS**0.5)
        logits: Tensor = self.fc(torch.cat(features, 1))
        return logits


def added_terms(columns: Sequence[Column]) -> list[Term]:
    """Return the terms of the features that follow the inputs."""
    places, pieces = _cut_numbers(columns)
    pairs = len(_pairs(columns))
    curve = Term("", family=_CURVES, swing=1 / pieces**0.5)
    product = Term("", family=_PRODUCTS, swing=_FURTHEST**2 / max(pairs, 1) ** 0.5)
    unit = Term("", family=_RANDOM, swing=_FURTHEST / _UNITS**0.5)
    return [curve] * (len(places) * pieces) + [product] * pairs + [unit] * _UNITS


def _pairs(columns: Sequence[Column]) -> Tensor:
    """Return the places of the two columns of each product."""
    paired = len(columns) if len(columns) <= _MOST_PAIRED else 0
    return torch.triu_indices(paired, paired, offset=1).T


def _summaries(columns: Sequence[Column], inputs: int) -> Tensor:
    """Return the matrix that makes one number of each of these first columns' inputs."""
    matrix = torch.zeros(inputs, len(columns))
    start = 0
    for place, column in enumerate(columns):
        count = len(column.categories)
        # Evenly spaced, so that no two categories fall together.
        values = torch.linspace(-1.5, 1.5, count)[torch.randperm(count)] if count else torch.ones(1)
        matrix[start : start + len(values), place] = values
        start += column.inputs
    return matrix


def _cut_numbers(columns: Sequence[Column]) -> tuple[list[int], int]:
    """Return the places of the inputs that are cut into pieces, and into how many each."""
    places = []
    start = 0
    for column in columns:
        if column.type == "number":
            places.append(start)
        start += column.inputs
    if not 0 < len(places) <= _MOST_NUMBERS:
        return [], _FEWEST_PIECES
    return places, max(min(_ALL_PIECES // len(places), _PIECES), _FEWEST_PIECES)
