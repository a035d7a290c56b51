"""Rows of a table, stored as float32 of shape (N, columns).

A cell is a number, a category's place in its column's list, or NaN if it is missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedmeadow.common.inputs.columns import Column
from fedmeadow.common.inputs.kind import Inputs

UNKNOWN = -1.0  # a category that is not in the list
FURTHEST = 10.0  # deviations from the mean: one slip of the keyboard must not ruin a round


class Encoder(nn.Module):
    """Each input reads one column: scaled, compared with a category, or tested for a gap."""

    source: Tensor
    centre: Tensor
    scale: Tensor
    is_number: Tensor
    is_flag: Tensor

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        inputs: list[tuple[int, float, float, bool, bool]] = []
        for place, column in enumerate(columns):
            inputs += [(place, code, 1.0, False, False) for code in range(len(column.categories))]
            inputs += [(place, column.mean, column.scale, True, False)] * (not column.categories)
            inputs += [(place, 0.0, 1.0, False, True)] * column.flagged
        names = ("source", "centre", "scale", "is_number", "is_flag")
        kinds = (torch.int64, torch.float32, torch.float32, torch.bool, torch.bool)
        for name, kind, values in zip(names, kinds, zip(*inputs, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=kind), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        cells = rows.float().index_select(1, self.source)
        missing = cells.isnan()
        apart = cells - self.centre
        scaled = (apart / self.scale).clamp(-FURTHEST, FURTHEST).masked_fill(missing, 0.0)
        marks = torch.where(self.is_flag, missing.float(), (apart == 0).float())
        return torch.where(self.is_number, scaled, marks)


@dataclass
class TableRows(Inputs):
    columns: Sequence[Column]

    def preprocessing(self) -> nn.Module:
        return Encoder(self.columns)

    def probes(self) -> Tensor:
        """A typical row, one that is far from it, and an empty one."""
        typical = [column.mean for column in self.columns]
        far = [len(c.categories) - 1 if c.categories else c.mean + c.scale for c in self.columns]
        return torch.tensor([typical, far, [torch.nan] * len(typical)], dtype=torch.float32)
