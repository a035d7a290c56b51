"""The geometry of the charts. The page draws them as SVG and tables, so names stay real text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# Of a line chart's plotting area.
WIDTH = 400
HEIGHT = 170
MOST_CELLS = 100  # a side of a heat map
_MOST_POINTS = 400
# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_GREY = "#9aa5ab"


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    dashed: bool
    points: list[tuple[float, float]]
    band: list[tuple[float, float]]  # the outline of its range over seeds, if any


@dataclass(frozen=True)
class LineChart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_label: str
    joined: bool
    bands: list[tuple[float, float]]  # shaded stripes, each by its left edge and its width


@dataclass(frozen=True)
class HeatMap:
    rows: list[str]
    columns: list[str]
    cells: list[list[tuple[int, float]]]  # a count, and its shade from 0 to 1
    cut: bool  # whether rows or columns were left out


Points = Mapping[int, float] | Sequence[tuple[float, float]]


def line_chart(
    title: str,
    series: Mapping[str, Points],
    x_label: str = "round",
    joined: bool = True,
    shaded: Iterable[int] = (),
    in_order: bool = False,
    guides: Mapping[str, Points] | None = None,
    ranges: Mapping[str, Mapping[int, tuple[float, float]]] | None = None,
) -> LineChart | None:
    """Values from 0 up, as lines or as dots. None if there are none.

    Points are joined by their x, or `in_order`. `guides` are drawn grey, and `ranges` as bands.
    """
    guides = guides or {}
    ranges = ranges or {}
    pairs = [
        (label, list(own.items() if isinstance(own, Mapping) else own)[::-1])
        for label, own in (*series.items(), *guides.items())
        if own
    ]
    if not pairs:
        return None
    across, up = zip(*(pair for _, own in pairs for pair in own), strict=True)
    highs = [high for own in ranges.values() for _, high in own.values()]
    xs = _ticks(max(across), least_step=1 if all(x == int(x) for x in across) else 1e-9)
    ys = _ticks(max([*up, *highs]), least_step=1e-9)
    step = WIDTH / xs[-1]
    lines = []

    def placed(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
        kept = points[:: math.ceil(len(points) / _MOST_POINTS) or 1]
        return [(round(step * x, 1), round(HEIGHT * (1 - max(y, 0) / ys[-1]), 1)) for x, y in kept]

    for number, (label, own) in enumerate(pairs):
        ends = sorted(ranges.get(label, {}).items())
        band = placed([(x, y[0]) for x, y in ends]) + placed([(x, y[1]) for x, y in ends])[::-1]
        lap, place = divmod(number, len(_COLOURS))
        is_guide = number >= len(pairs) - len(guides)
        colour, dashed = (_GREY, True) if is_guide else (_COLOURS[place], lap % 2 == 1)
        points = placed(own if in_order else sorted(own, reverse=True))
        lines.append(Line(label, colour, dashed, points, band))
    return LineChart(
        title,
        lines,
        [(step * x, f"{x:g}") for x in xs],
        [(HEIGHT * (1 - y / ys[-1]), f"{y:g}") for y in ys],
        x_label,
        joined,
        [(round(step * (x - 0.5), 2), round(step, 2)) for x in shaded],
    )


def heat_map(
    rows: Sequence[str], columns: Sequence[str], counts: Mapping[tuple[int, int], int]
) -> HeatMap:
    """Each cell is shaded by its share of its row's largest."""
    shown = range(min(len(columns), MOST_CELLS))
    cells = []
    for row in range(min(len(rows), MOST_CELLS)):
        own = [counts.get((row, column), 0) for column in shown]
        largest = max(*own, 1)
        cells.append([(count, round(math.sqrt(count / largest), 2)) for count in own])
    cut = max(len(rows), len(columns)) > MOST_CELLS
    return HeatMap(list(rows[:MOST_CELLS]), list(columns[:MOST_CELLS]), cells, cut)


def _ticks(largest: float, least_step: float) -> list[float]:
    """Round numbers from 0 to just beyond `largest`."""
    rough = max(largest / 5, least_step) if largest > 0 else 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * number for number in range(max(math.ceil(largest / step - 1e-9), 1) + 1)]
