"""Which columns of a table hold the label, site, split and group, and which are features."""

from dataclasses import dataclass

from fedmeadow.common.data.files.frame import Joined, distinct
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.names.column_roles import USUAL_HEADINGS, heading_key
from fedmeadow.common.names.spelling import column_key

_FEWEST_GROUPS = 10


@dataclass(frozen=True)
class Roles:
    """The headings of a table, by what their columns are for."""

    labels: list[str]  # one heading, one a finding, or none
    named: dict[str, str]  # the headings of the site, the split and the group, if there are any
    features: list[str]


def label_headings(reading: Reading) -> Wanted:
    """Return the headings by which a labelled file's row of headings is known."""
    named = reading.finding_columns or [reading.column("label")]
    return Wanted(tuple(named) if named[0] else USUAL_HEADINGS["label"])


def roles_in(table: Joined, reading: Reading) -> Roles:
    """Return what each column of a table is for."""
    headings = table.headings
    dropped = set(map(column_key, reading.data.drop_columns))
    reading.check_has_named(table.name, headings)
    labels = reading.find_findings(table.name, headings)
    labels = labels or list(reading.find_all(table.name, headings, "label").values())
    named = {}
    for meaning, heading in reading.find_all(
        table.name, headings, "site", "split", "group"
    ).items():
        is_asked = bool(reading.column(meaning))
        if is_asked or (column_key(heading) not in dropped and not _is_an_arm(table, heading)):
            named[meaning] = heading
    taken = dropped | set(map(column_key, (*labels, *named.values())))
    # A site or a split that is only to be ignored is no feature either.
    for meaning in ("site", "split"):
        if reading.column(meaning) == NONE:
            usual = USUAL_HEADINGS[meaning]
            taken |= {column_key(name) for name in headings if heading_key(name) in usual}
    features = [heading for heading in headings if column_key(heading) not in taken]
    return Roles(labels, named, features)


def _is_an_arm(table: Joined, heading: str) -> bool:
    """In a table, a column 'group' with a few values is a treatment or the like."""
    kinds = distinct(table.column(heading, everywhere=False))[0]
    return heading_key(heading) == "group" and len(kinds) < min(_FEWEST_GROUPS, len(table) / 4)
