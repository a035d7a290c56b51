"""The rows of a cohort's table, and what each cell shows. The page and the CSV share them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fedmeadow.common.cohort.figures import Account, Cohort, Count, Figures
from fedmeadow.common.cohort.outline import Variable
from fedmeadow.common.config.privacy_table import FLOOR

OVERALL = "Overall"
SUPPRESSED = "suppressed"
TOO_SMALL = "too few patients"
NOT_RECORDED = "not recorded"
OTHER_TYPE = "another type"
IN_PART = "leaves out some values"
NEARLY_ALL = "nearly all"
VAGUE = "imprecise"

MEAN = "mean (SD)"
RARE = "rare values together"
MISSING = "missing"
_NOTABLE = 0.05  # of the rows must have rare values, for those to get a row


@dataclass(frozen=True)
class Cell:
    """One figure at one site. Whatever it does not tell is None.

    Attributes:
        count: A number of rows or patients.
        margin: The most by which the true count differs from that.
        percent: The count's share of the site's rows.
        mean: That of a number.
        deviation: Its standard deviation.
        rounded_to: The step to which those two are rounded.
        note: Why there is no figure, or how to read it.
    """

    count: int | None = None
    margin: int | None = None
    percent: float | None = None
    mean: float | None = None
    deviation: float | None = None
    rounded_to: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Row:
    """A row of the table, with a cell for each of `accounts_of`.

    Attributes:
        variable: The column's heading.
        unit: That of its numbers.
        statistic: "count" for a size or a value, or else what the row gives, such as "missing".
        value: The category that it counts, if it counts one.
    """

    variable: str
    unit: str
    statistic: str
    value: str
    cells: list[Cell]


def accounts_of(cohort: Cohort) -> list[tuple[str, Account]]:
    """Return the table's columns by their titles. A cohort of one site needs only one."""
    is_single = cohort.overall.size.sites + cohort.overall.size.too_small == 1
    return [(OVERALL, cohort.overall), *({} if is_single else cohort.sites).items()]


def size_rows(cohort: Cohort) -> list[Row]:
    """Return the exact number of patients, and that of their examples if it is another."""
    sizes = [account.size for _, account in accounts_of(cohort)]
    counts = {
        "Patients": [size.patients for size in sizes],
        cohort.noun.capitalize(): [size.rows for size in sizes],
    }
    return [
        Row(name, "", "count", "", [Cell(n, 0) if n else Cell(note=TOO_SMALL) for n in numbers])
        for name, numbers in counts.items()
        if name == "Patients" or numbers != counts["Patients"]
    ]


def variable_rows(cohort: Cohort) -> Iterator[list[Row]]:
    """Yield the rows of each variable. That of the missing values is the last."""
    accounts = [account for _, account in accounts_of(cohort)]
    for place, variable in enumerate(cohort.outline.variables):
        by_site = [_cells(variable, each.figures[place], each) for each in accounts]
        rows = [
            Row(variable.name, variable.unit, *key, [cells[key] for cells in by_site])
            for key in by_site[0]
        ]
        rare = cohort.overall.figures[place].rare
        has_many_rare = rare.low >= max(_NOTABLE * cohort.overall.size.rows, FLOOR)
        yield [row for row in rows if row.statistic != RARE or has_many_rare]


def _cells(variable: Variable, figures: Figures, account: Account) -> dict[tuple[str, str], Cell]:
    """Return one site's cells for a variable, by their statistic and value."""
    rows = account.size.rows
    if variable.kind == "numbers":
        cells = {(MEAN, ""): _of_numbers(figures)}
    elif variable.kind == "yes-no":
        cells = {("count", variable.values[0]): _of_count(figures.values[0], rows)}
    else:
        counts = zip(variable.values, figures.values, strict=True)
        cells = {("count", value): _of_count(count, rows) for value, count in counts}
        cells[RARE, ""] = _of_count(figures.rare, rows)
    missing = _of_count(figures.missing, rows)
    if not rows:
        missing = Cell(note=TOO_SMALL)
        cells = dict.fromkeys(cells, missing)
    elif figures.missing.low == rows:
        cells = dict.fromkeys(cells, Cell(note=NOT_RECORDED))
    elif figures.marks.other_type == account.size.sites:
        cells = dict.fromkeys(cells, Cell(note=OTHER_TYPE))
    return cells | {(MISSING, ""): missing}


def _of_count(count: Count, rows: int) -> Cell:
    if count.is_suppressed or not rows:
        return Cell(note=SUPPRESSED)
    if count.low < count.high > rows - FLOOR:
        return Cell(note=NEARLY_ALL)
    # An estimate that looked exact would invite a subtraction whose result is not true.
    shown = round(count.low) if count.low == count.high else FLOOR * round(count.estimate / FLOOR)
    margin = math.ceil(max(shown - count.low, count.high - shown))
    is_vague = count.high - count.low > max(count.estimate / 2, 2 * FLOOR)
    return Cell(shown, margin, round(100 * shown / rows, 1), note=VAGUE if is_vague else "")


def _of_numbers(figures: Figures) -> Cell:
    moments = figures.moments
    if not moments.is_known:
        return Cell(note=SUPPRESSED)
    marks = figures.marks
    grain = float(f"{moments.grain:.2g}")
    digits = decimals_of(grain)
    return Cell(
        mean=round(moments.mean, digits) + 0.0,  # never a negative zero
        deviation=round(moments.deviation, digits),
        rounded_to=grain,
        note=IN_PART if marks.trimmed or marks.withheld or marks.other_type else "",
    )


def decimals_of(grain: float) -> int:
    """Return the decimals that a number rounded to this step has. A constant has no step."""
    return -math.floor(math.log10(grain) + 1e-9) if grain else 6
