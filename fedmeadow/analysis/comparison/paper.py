"""A comparison's tables as a paper sets them: methods are rows, and settings are columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from fedmeadow.analysis.comparison.columns import COSTS, Columns, cell_of, filled, score_of
from fedmeadow.analysis.comparison.entries import Entry, by_setting
from fedmeadow.common.tasks.figures import Cell, Figure, Table, units_of
from fedmeadow.common.text import spell

_AT_EDGE = "†"
_ABSENT = "-"
CellOf = Callable[[Entry], Cell]


def score_table(columns: Columns, entries: Sequence[Entry]) -> Table:
    """Return the test scores and the costs, with the best of each column marked."""
    names = list(columns.view.columns) or _usual_columns(columns, entries)
    cells: dict[str, CellOf] = {}
    if len({len(entry.records) for entry in entries}) > 1:
        cells["Seeds"] = lambda entry: len(entry.records)
    for name in names:
        cells[score_of(columns.presenter, name).title] = _reader(columns, name)
    table = _by_method_and_setting("Test scores", entries, cells)
    return replace(table, aside=" ".join(filter(None, _caption(columns, entries, names))))


def tuning_table(entries: Sequence[Entry]) -> Table | None:
    """Return the values that validation data chose, or None if nothing was tuned."""

    def reader(key: str) -> CellOf:
        def chosen(entry: Entry) -> Cell:
            if entry.tuned.get(key) is None:
                return _ABSENT
            return spell(entry.tuned[key]) + (_AT_EDGE if key in entry.edges else "")

        return chosen

    cells = {key: reader(key) for entry in entries for key in entry.tuned}
    if not cells:
        return None
    aside = "Each was chosen on validation data, with other seeds than those of the test scores."
    if any(entry.edges for entry in entries):
        aside += f" {_AT_EDGE} marks a value at the edge of its grid."
    return replace(_by_method_and_setting("Tuned settings", entries, cells), aside=aside)


def _reader(columns: Columns, name: str) -> CellOf:
    return lambda entry: cell_of(columns.presenter, name, entry.line)


def _usual_columns(columns: Columns, entries: Sequence[Entry]) -> list[str]:
    """Return the ranking score, those for which methods are made, and the costs.

    With one setting there is room for the task's other main scores. A score that would repeat an
    earlier column is left out.
    """
    presenter = columns.presenter
    summaries = [record.summary for entry in entries for record in entry.records]
    names = [columns.ranked_by]
    if summaries and len(by_setting(entries)) == 1:
        names += [score.key for score in presenter.key_scores(summaries[0])]
    names += presenter.purpose_columns(columns.ranked_by)
    lines = [entry.line for entry in entries]
    distinct: dict[tuple[object, ...], str] = {}
    for name in filled(names, lines):
        distinct.setdefault(tuple(line[f"{name}_mean"] for line in lines), name)
    return [*(distinct.values() or names[:1]), *filled(list(COSTS), lines)]


def _by_method_and_setting(
    title: str, entries: Sequence[Entry], cells: Mapping[str, CellOf]
) -> Table:
    """Return a table with a group of columns for each of `cells`, and in it one for a setting."""
    settings = by_setting(entries)
    methods = list(dict.fromkeys(method for named in settings.values() for method in named))
    headings = ["Method"]
    groups = [""]
    columns: list[Sequence[Cell]] = [methods]
    for group, cell in cells.items():
        for setting, named in settings.items():
            headings.append(f"{group}, {setting}" if setting else group)
            groups.append(group if setting else "")
            column = [cell(named[method]) if method in named else _ABSENT for method in methods]
            columns.append(_with_best(column))
    return Table(title, headings, list(zip(*columns, strict=True)), groups=groups)


def _with_best(column: Sequence[Cell]) -> list[Cell]:
    """Mark the best figure, and any that reads the same, unless that is all of the column."""
    figures = [cell for cell in column if isinstance(cell, Figure) and cell.value is not None]
    if not figures:
        return list(column)
    pick = max if figures[0].score.higher_is_better else min
    best = pick(figures, key=lambda figure: figure.value or 0.0).number
    is_best = [isinstance(cell, Figure) and cell.number == best for cell in column]
    if all(is_best):
        return list(column)
    return [
        replace(cell, is_best=True) if marked and isinstance(cell, Figure) else cell
        for cell, marked in zip(column, is_best, strict=True)
    ]


def _caption(columns: Columns, entries: Sequence[Entry], names: Sequence[str]) -> Iterator[str]:
    presenter = columns.presenter
    counts = {len(entry.records) for entry in entries}
    seeds = "the seeds" if len(counts) > 1 else f"{max(counts)} seeds"
    spread = "One seed" if counts == {1} else f"Mean ± standard deviation over {seeds}"
    yield f"{spread}, with the best of each column in bold."
    scores = [score_of(presenter, name) for name in names if name not in COSTS]
    units = units_of(scores)
    yield f"Scores are in {units[0].lower()}{units[1:]}" if units else ""
    yield from presenter.whose_scores([run.summary for entry in entries for run in entry.records])
    basic = f"{presenter.basic.key}_mean"
    if any(entry.records and entry.line[basic] is None for entry in entries):
        yield "A method without a global model has the clients' own as its worst client's."
    if {"bytes_up", "bytes_down"} & set(names):
        yield "Traffic is that of the whole run, with its finish and its scoring."
    if columns.view.target is not None:
        target = Figure(columns.followed, columns.view.target).in_words()
        yield (
            f"The target is a test {columns.followed.title} of {target}. On the way to it, a "
            "finish counts as a round, and scoring as no traffic."
        )
    tuned = dict.fromkeys(key for entry in entries for key in entry.tuned)
    if tuned:
        yield f"Validation data chose {', '.join(tuned)} for each method and setting."
