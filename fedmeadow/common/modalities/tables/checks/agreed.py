"""The checks that the clients' reports must pass before their columns are agreed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.modalities.tables.checks.codes import (
    belongs_to_sites,
    other_codes,
    shares_of_codes,
)
from fedmeadow.common.modalities.tables.checks.faults import Fault, settle, unsettled
from fedmeadow.common.modalities.tables.checks.follow_up import is_follow_up
from fedmeadow.common.modalities.tables.checks.give_away import gives_label_away
from fedmeadow.common.modalities.tables.checks.units import other_units, placeholders, unrecorded
from fedmeadow.common.modalities.tables.spec import (
    Column,
    ColumnSummary,
    Holders,
    TableReport,
    code_of,
)
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices

# A check takes a column's name and each client's summary of it.
Check = Callable[[str, Holders], Iterator[Fault]]
AGAINST_THE_LABEL: tuple[Check, ...] = (is_follow_up, gives_label_away)
BETWEEN_SITES: tuple[Check, ...] = (other_codes, other_units, unrecorded)


def check_columns(
    columns: Sequence[Column],
    reports: Mapping[str, TableReport],
    data: Data,
    has_sites: bool,
    notices: Notices,
) -> tuple[Column, ...]:
    """Refuse the faults of these columns, and return them with what new rows are to be held to.

    Only sites are held against each other, since dealt clients differ on purpose.
    """
    by_key = _by_column(reports)
    checks = AGAINST_THE_LABEL + (BETWEEN_SITES if has_sites else ())
    faults = list(_in_target(reports)) if has_sites else []
    checked = []
    for column in columns:
        holders = by_key[column_key(column.name)]
        faults += _up_to_a_refusal(checks, column.name, holders, data)
        differs = column.differs or (has_sites and belongs_to_sites(holders))
        codes = () if column.categories else shares_of_codes(holders)
        checked.append(column.model_copy(update={"differs": differs, "codes": codes}))
    settle(faults, data, notices)
    return tuple(columns if data.as_0_3 else checked)


def check_unreported(blanks: Iterable[ColumnSummary], data: Data, notices: Notices) -> None:
    """Check one site's columns against its labels. Alone, it refuses only what it is sure of."""
    faults = []
    for blank in blanks:
        faults += _up_to_a_refusal(AGAINST_THE_LABEL, blank.name, {"": blank}, data)
    settle(faults, data, notices)


def disagreements(reports: Mapping[str, TableReport], data: Data) -> list[str]:
    """Return all that the checks find in these sites' reports, each with its cure."""
    return [fault.in_full() for fault in _all_faults(reports, data)]


def refusals(reports: Mapping[str, TableReport], data: Data) -> list[str]:
    """Return only those `disagreements` for which a run would be refused."""
    return [fault.in_full() for fault in _all_faults(reports, data) if fault.cure]


def _all_faults(reports: Mapping[str, TableReport], data: Data) -> list[Fault]:
    reports = without_placeholders(reports, data)
    faults = unsettled(_in_target(reports), data)
    for holders in _by_column(reports).values():
        if not any(summary.known for summary in holders.values()):
            continue  # it is left out, as dates are
        name = next(iter(holders.values())).name
        faults += _up_to_a_refusal(AGAINST_THE_LABEL + BETWEEN_SITES, name, holders, data)
    return faults


def _up_to_a_refusal(
    checks: Sequence[Check], name: str, holders: Holders, data: Data
) -> list[Fault]:
    """Return a column's faults up to the first check that refuses it. The next would echo that."""
    faults = []
    for check in checks:
        found = unsettled(check(name, holders), data)
        if check is gives_label_away and _is_singled_out(name, data):
            found = [replace(fault, cure="") for fault in found]
        faults += found
        if any(fault.cure for fault in faults):
            break
    return faults


def _is_singled_out(name: str, data: Data) -> bool:
    """Say whether the user has asked for this very column as a feature, by its type alone.

    A private run must list the categories of every column, so those say nothing of one.
    """
    entry = data.stated().get(column_key(name))
    return bool(entry and entry.type == "category" and not entry.categories)


def without_placeholders(reports: Mapping[str, TableReport], data: Data) -> dict[str, TableReport]:
    """Return the reports as if each site had named its placeholders as codes for a gap."""
    if data.as_0_3:
        return dict(reports)
    stated = data.stated()
    emptied: dict[tuple[str, str], ColumnSummary] = {}
    for key, holders in _by_column(reports).items():
        entry = stated.get(key)
        for site, value in placeholders(holders).items():
            if not (entry and (entry.differs or value in entry.real)):
                emptied[site, key] = _emptied(holders[site], value)
    treated = {}
    for site, report in reports.items():
        columns = [emptied.get((site, column_key(old.name)), old) for old in report.columns]
        treated[site] = report.model_copy(update={"columns": columns})
    return treated


def _emptied(summary: ColumnSummary, placeholder: float) -> ColumnSummary:
    return ColumnSummary(
        name=summary.name,
        holds="nothing",
        missing=summary.known + summary.missing,
        decimal=summary.decimal,
        missing_codes=(*summary.missing_codes, code_of(placeholder))[-50:],
    )


def _in_target(reports: Mapping[str, TableReport]) -> Iterator[Fault]:
    """A measurement that is to be predicted has a unit too."""
    targets = {site: report.target for site, report in reports.items() if report.target}
    if targets:
        yield from other_units(next(iter(targets.values())).name, targets)


def _by_column(reports: Mapping[str, TableReport]) -> dict[str, dict[str, ColumnSummary]]:
    by_key: dict[str, dict[str, ColumnSummary]] = defaultdict(dict)
    for client in sorted(reports):
        for summary in reports[client].columns:
            by_key[column_key(summary.name)][client] = summary
    return by_key
