"""How often the checks between sites refuse made-up federations, with a fault and without.

    python benchmarks/column_checks.py [TRIALS]

Each federation has two to eight sites and ten columns. The sites' patients differ: a mean by
about half a deviation, a deviation by about 15 %, and the odds of a category by about 1.6 times.
"""

import sys
from collections.abc import Callable

import numpy as np

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.modalities.tables.checks.agreed import disagreements
from fedmeadow.common.modalities.tables.floor import Floor
from fedmeadow.common.modalities.tables.spec import ColumnSummary, TableReport

SIZES = {"10 to 30 rows": (10, 30), "30 to 100": (30, 100), "100 to 1,000": (100, 1000)}
NORMAL = {"age": (62, 13), "weight": (78, 16), "pressure": (135, 22), "temperature": (37, 0.7)}
SKEWED = {"creatinine": (1.0, 0.4), "crp": (10.0, 1.1)}  # the median, and the logarithm's deviation
SHARES = {"sex": (0.5, 0.5), "ward": (0.4, 0.3, 0.15, 0.1, 0.05)}
CODED = {"smoker": (0.7, 0.3), "grade": (0.25, 0.35, 0.25, 0.15)}
FAULTS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "None": ("age", lambda cells: cells),
    "Creatinine times 88.4": ("creatinine", lambda cells: cells * 88.4),
    "CRP by 10": ("crp", lambda cells: cells / 10),
    "kPa": ("pressure", lambda cells: cells / 7.50062),
    "Pounds": ("weight", lambda cells: cells * 2.20462),
    "Fahrenheit": ("temperature", lambda cells: cells * 1.8 + 32),
    "Kelvins": ("temperature", lambda cells: cells + 273.15),
    "K and M for F and M": ("sex", lambda cells: np.where(cells == 0, 2, cells)),
    "1 and 2 for 0 and 1": ("smoker", lambda cells: cells + 1),
    "1 to 4 for 0 to 3": ("grade", lambda cells: cells + 1),
}


def site_columns(rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """Return the columns of a site with a case mix of its own."""

    def scores() -> np.ndarray:
        return rng.normal(rng.normal(0, 0.5), np.exp(rng.normal(0, 0.15)), rows)

    columns = {name: mean + spread * scores() for name, (mean, spread) in NORMAL.items()}
    for name, (median, spread) in SKEWED.items():
        columns[name] = median * np.exp(spread * scores())
    for name, shares in (SHARES | CODED).items():
        odds = np.array(shares) * np.exp(rng.normal(0, 0.5, len(shares)))
        columns[name] = rng.choice(len(shares), rows, p=odds / odds.sum())
    return columns


def report_of(columns: dict[str, np.ndarray]) -> TableReport:
    """Return what a site with these columns reports."""
    floor = Floor(np.arange(len(columns["age"])), 5)
    shown = []
    for name, cells in columns.items():
        if name in SHARES:
            blank = ColumnSummary(name=name, holds="categories")
            shown.append((blank, floor.of_categories(list("FMKAB"), cells, named=True)))
        else:
            blank = ColumnSummary(name=name, holds="numbers")
            shown.append((blank, floor.of_numbers(cells.astype(float))))
    return TableReport(columns=floor.report(shown))


def refusals(sizes: tuple[int, int], seed: int) -> list[bool]:
    """Say for each fault, at the first site, whether the federation is refused for it."""
    rng = np.random.default_rng(seed)
    sites = rng.integers(2, 9)
    first, *others = (site_columns(rng, int(rng.integers(*sizes))) for _ in range(sites))
    reports = {f"site {number}": report_of(columns) for number, columns in enumerate(others)}
    refused = []
    for fault, (name, change) in FAULTS.items():
        reports["odd"] = report_of(first | {name: change(first[name])})
        found = [text for text in disagreements(reports, Data()) if "data.mapping" in text]
        refused.append(any(fault == "None" or f"'{name}'" in text for text in found))
    return refused


def main() -> None:
    """Print the share of refused federations, by fault and by the size of the sites."""
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    shares = [
        np.mean([refusals(sizes, seed) for seed in range(trials)], axis=0)
        for sizes in SIZES.values()
    ]
    print(f"| Fault at one site | {' | '.join(SIZES)} |")
    for fault, row in zip(FAULTS, np.transpose(shares), strict=True):
        print(f"| {fault} | {' | '.join(f'{100 * share:.1f} %' for share in row)} |")


if __name__ == "__main__":
    main()
