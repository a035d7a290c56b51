"""Which columns matter to a model. The server has no rows, so it makes some up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedmeadow.common.modalities.tables.spec import UNKNOWN, Column, TableSpec

_ROWS = 1024
_FEWEST_ROWS = 32
_BUDGET = 1 << 25  # inputs that are encoded, over all columns


@torch.no_grad()
def column_effects(
    spec: TableSpec, contrast: Callable[[Tensor], Tensor | None]
) -> list[dict[str, Any]]:
    """Return by how much each column moves the task's contrast, if it has one, the largest first.

    `effect` is its deviation as the column varies and the others stay. For a linear model and a
    number, that is the size of its weight. The columns are drawn independently of each other.
    """
    columns = spec.columns
    generator = torch.Generator().manual_seed(0)
    count = min(max(_BUDGET // (len(columns) * spec.width), _FEWEST_ROWS), _ROWS)
    rows, others = (_draw(columns, count, generator) for _ in range(2))
    before = contrast(rows)
    if before is None:
        return []
    effects = []
    for place, column in enumerate(columns):
        changed = rows.clone()
        changed[:, place] = others[:, place]
        after = contrast(changed)
        assert after is not None
        moved = after - before
        was = rows[:, place]
        now = others[:, place]
        if column.categories:
            gains = [moved[now == code].mean() for code in range(len(column.categories))]
            raised_by = column.categories[int(torch.stack(gains).nan_to_num(-torch.inf).argmax())]
        else:
            rises = bool((moved * (now - was)).sum() > 0)
            low, high = ("no", "yes") if column.yes_no else ("lower", "higher")
            raised_by = high if rises else low
        effect = float((moved.square().mean() / 2).sqrt())
        effects.append({"name": column.name, "effect": effect, "raised_by": raised_by})
    return sorted(effects, key=lambda entry: -entry["effect"])


def _draw(columns: Sequence[Column], count: int, generator: torch.Generator) -> Tensor:
    def cells(column: Column) -> Tensor:
        if column.categories:
            shares = column.shares or [1 / len(column.categories)] * len(column.categories)
            chances = torch.tensor([max(1 - sum(shares), 0), *shares])
            return torch.multinomial(chances, count, True, generator=generator) + UNKNOWN
        if column.yes_no:
            return (torch.rand(count, generator=generator) < column.mean).float()
        return column.mean + column.scale * torch.randn(count, generator=generator)

    return torch.stack(list(map(cells, columns)), 1)
