"""The one table of a run's sites or clients: what each holds, and how well it is served."""

import math

from fedmeadow.analysis.model_scores import has_personal_models
from fedmeadow.analysis.reports.record import Record
from fedmeadow.common.tasks.figures import (
    MOST_ROWS,
    UNFOLDED_ROWS,
    Cell,
    Figure,
    Table,
    count_cell,
    heading,
    units_of,
)
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import ClientScores, Details, Summary


def client_table(record: Record, details: Details) -> Table:
    """Return a row for each client. Of many, those that are served worst come first."""
    summary = record.summary
    presenter = presenter_of(summary.task)
    pairs = list(zip(summary.clients, details.clients, strict=True))
    is_long = len(pairs) > UNFOLDED_ROWS
    if is_long:
        pairs.sort(key=lambda pair: served(presenter, pair[0]))
    clients = [client for client, _ in pairs[:MOST_ROWS]]
    counted = [counts for _, counts in pairs[:MOST_ROWS]]
    by_column: dict[str, list[Cell]] = {
        "Site" if record.has_sites else "Client": [client.name for client in clients],
        "Training": [count_cell(client.samples) for client in clients],
    }
    if record.has_sites:
        by_column["Test"] = [count_cell(counts.tested) for counts in counted]
    is_assessed = record.has_sites and any(client.intervals for client in clients)
    add_scores = _add_assessments if is_assessed else _add_basic_scores
    aside = add_scores(by_column, summary, clients)
    if not record.has_sites:
        aside = (
            "The data was divided among made-up clients. Each is scored on the whole test set, "
            f"weighted by the mix that it trains on. {aside}"
        )
    return Table(
        f"The {len(pairs):,} {'sites' if record.has_sites else 'clients'}",
        list(by_column),
        list(zip(*by_column.values(), strict=True)),
        aside + (" The worst come first." if is_long else ""),
        has_bars=not is_assessed,
        heat=presenter.holdings(summary, counted),
        shown=UNFOLDED_ROWS,
    )


def served(presenter: Presenter, client: ClientScores) -> float:
    """Return a client's basic score with the global model, or else its own, or else infinity."""
    for key in (presenter.basic.key, f"personal_{presenter.basic.key}"):
        value = client.value(key)
        if value is not None:
            return value
    return math.inf


def _add_assessments(
    by_column: dict[str, list[Cell]], summary: Summary, sites: list[ClientScores]
) -> str:
    """Add the sites' scores with their intervals, and return what to say of those columns."""
    presenter = presenter_of(summary.task)
    shown = presenter.key_scores(summary)
    scored = presenter.site_table(summary, {site.name: site for site in sites}, shown)
    for place, title in list(enumerate(scored.columns))[2:]:
        by_column[title] = [row[place] for row in scored.rows]
    if has_personal_models(summary):
        by_column[f"{heading(shown[0])}, personal model"] = [
            Figure.of(shown[0], site.personal or ClientScores()) for site in sites
        ]
    whose = "Each site's scores are of its own test examples, with the 95 % interval in brackets."
    return " ".join(filter(None, [whose, units_of(shown), scored.aside]))


def _add_basic_scores(
    by_column: dict[str, list[Cell]], summary: Summary, clients: list[ClientScores]
) -> str:
    """Add the one score that every client has, and return what to say of those columns."""
    basic = presenter_of(summary.task).basic
    keys = {}
    if summary.value(basic.key) is not None:
        keys[heading(basic)] = basic.key
    if has_personal_models(summary):
        keys[f"{heading(basic)}, personal model"] = f"personal_{basic.key}"
    for title, key in keys.items():
        by_column[title] = [Figure(basic, client.value(key)) for client in clients]
    return units_of([basic])
