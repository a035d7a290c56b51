"""The page of a cohort: where the sites disagree, and then the table as a paper prints it."""

from collections.abc import Iterator

from fedmeadow.analysis.cohort import cells
from fedmeadow.analysis.cohort.cells import Cell, Row, accounts_of, size_rows, variable_rows
from fedmeadow.analysis.page import Line, PaperTable, Prose, Section, render_page
from fedmeadow.common.cohort.figures import Cohort
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.tasks.figures import MOST_ROWS, Table
from fedmeadow.common.text import some

_SITES_ACROSS = 6  # as many as fit a printed page
_SIGNS = {cells.SUPPRESSED: "*", cells.TOO_SMALL: "*", cells.IN_PART: "†", cells.VAGUE: "‡"}
FOOTNOTES = {
    "*": "Suppressed, since it could stand for fewer than five patients, or give such a cell away.",
    "†": "Without a few values that lie far from all others, or without a site whose numbers are "
    "suppressed or of another type.",
    "‡": "A range, since suppressed cells or coarse rounding leave the count imprecise.",
}
_ROUNDING = (
    f"Each site rounds its counts to {FLOOR} patients, or to more if it chooses, so they need not "
    "add up. An overall count is the sum of those. Means and standard deviations (SD) are rounded "
    "too, more coarsely where there are few patients. cohort.csv has the margin of every figure. "
    "Counts and percentages are of all {noun}."
)
_WHO = (
    "The table is of the whole cohort: the patients for training, validation and test together. A "
    "run tells the server of the training patients alone. The rounding keeps that from showing a "
    "few test patients by subtraction. Where the data names no patient, each example counts as "
    "one. Examples that a run would leave out, such as copies, are left out here too."
)
_SECURE = (
    "Under secure sums the server has received only totals, so its page has only the overall "
    "column. Each real site has a page with its own column, in its state folder."
)


def cohort_page(cohort: Cohort) -> str:
    """Return the HTML page of a cohort."""
    sections: list[Section] = []
    if cohort.disagreements:
        aside = "A run refuses most of these. Settle them, and describe the cohort again."
        sections.append(Prose("Where the sites disagree", [], cohort.disagreements, aside))
    sections += _tables(cohort)
    reasons = cohort.outline.left_out.items()
    left_out = [[name, reason] for reason, names in reasons for name in names][:MOST_ROWS]
    if left_out:
        columns = ["Column", "Such columns are left out, since"]
        sections.append(Table("Columns that are left out", columns, left_out, has_words=True))
    paragraphs = [_WHO, _SECURE] if cohort.is_secure else [_WHO]
    sections.append(Prose("How this was counted", paragraphs))
    alarm = bool(cohort.disagreements)
    return render_page("The cohort", _size_in_words(cohort), _conclusion(cohort), sections, alarm)


def cell_in_words(cell: Cell) -> str:
    """Return a cell as the page prints it."""
    sign = _SIGNS.get(cell.note, "")
    if cell.mean is not None:
        if not cell.rounded_to:
            return f"{cell.mean:,g} (0){sign}"
        digits = max(cells.decimals_of(cell.rounded_to), 0)
        return f"{cell.mean:,.{digits}f} ({cell.deviation:,.{digits}f}){sign}"
    if cell.count is None:
        return sign or cell.note
    if cell.note == cells.VAGUE and cell.margin:
        return f"{max(cell.count - cell.margin, FLOOR):,} to {cell.count + cell.margin:,}{sign}"
    if cell.percent is None or not cell.count:
        return f"{cell.count:,}"
    return f"{cell.count:,} ({_percent(cell.percent)})"


def _percent(percent: float) -> str:
    if 0.5 < percent < 99.5 or percent == 100:
        return f"{percent:.0f} %"
    return f"{percent:.1f} %" if percent else "<0.1 %"


def _size_in_words(cohort: Cohort) -> str:
    size = cohort.overall.size
    rows = f" with {size.rows:,} {cohort.noun}" if size.rows != size.patients else ""
    sites = f" at {size.sites:,} sites" if size.sites > 1 else ""
    return f"{size.patients:,} patients{rows}{sites}, before any training"


def _conclusion(cohort: Cohort) -> list[str]:
    count = len(cohort.disagreements)
    size = cohort.overall.size
    said = []
    if count:
        said.append(f"{count:,} {'thing needs' if count == 1 else 'things need'} a look first.")
    elif size.sites > 1:
        said.append("No disagreement between the sites was found.")
    return [*said, *omissions(cohort)]


def omissions(cohort: Cohort) -> list[str]:
    """Return sentences on the patients who are in no figure."""
    size = cohort.overall.size
    said = []
    if size.too_small:
        names = some((name for name, site in cohort.sites.items() if site.size.too_small), 20)
        said.append(
            f"Sites with too few patients to be described are in no figure: "
            f"{names or size.too_small}."
        )
    if size.training_only:
        names = some((name for name, site in cohort.sites.items() if site.size.training_only), 20)
        said.append(
            "Sites that hold out fewer than five patients describe only their training patients: "
            f"{names or size.training_only}."
        )
    return said


def _tables(cohort: Cohort) -> Iterator[PaperTable]:
    """Yield the table in parts, each of which has the overall column and some of the sites."""
    accounts = accounts_of(cohort)
    lines = list(_lines(cohort))
    places = [place for place, (_, account) in enumerate(accounts) if account.size.sites][1:]
    parts = [places[at : at + _SITES_ACROSS] for at in range(0, len(places), _SITES_ACROSS)] or [[]]
    for number, part in enumerate(parts):
        shown = [0, *part]
        cut = [
            Line(line.name, [line.cells[place] for place in shown if line.cells], line.is_inner)
            for line in lines
        ]
        used = "".join(cell for line in cut for cell in line.cells)
        footnotes = [f"{sign} {text}" for sign, text in FOOTNOTES.items() if sign in used]
        yield PaperTable(
            "Table 1, continued" if number else "Table 1. Characteristics of the cohort",
            ["Characteristic", *(accounts[place][0] for place in shown)],
            cut,
            [_ROUNDING.format(noun=cohort.noun), *footnotes],
        )


def _lines(cohort: Cohort) -> Iterator[Line]:
    for size in size_rows(cohort):
        yield _line(f"{size.variable}, n", size)
    for *rows, missing in variable_rows(cohort):
        name = f"{missing.variable} ({missing.unit})" if missing.unit else missing.variable
        if rows and rows[0].statistic == cells.MEAN:
            yield _line(f"{name}, mean (SD)", rows[0])
        elif len(rows) == 1 and rows[0].value:
            yield _line(f"{name}: {rows[0].value}, n (%)", rows[0])
        else:
            yield Line(f"{name}, n (%)", [])
            yield from (_line(row.value or "Rare values together", row, True) for row in rows)
        if missing.cells[0].count != 0:
            yield _line("Missing", missing, True)


def _line(name: str, row: Row, is_inner: bool = False) -> Line:
    return Line(name, list(map(cell_in_words, row.cells)), is_inner)
