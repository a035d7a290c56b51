"""Which columns of a table hold the label, site, split, group and text, and which are features."""

from dataclasses import dataclass

from fedmeadow.common.data.files.frame import Joined, distinct
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.data.rows.cells import Cells
from fedmeadow.common.data.rows.column_types import is_prose
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import USUAL_HEADINGS, heading_key
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.text import some

TEXT_HEADINGS = ("text", "sentence", "review", "note", "notes", "report", "message", "comment")
_FEWEST_GROUPS = 10


@dataclass(frozen=True)
class Roles:
    labels: list[str]  # one heading, one a finding, or none
    named: dict[str, str]  # the headings of the site, the split and the group, if there are any
    features: list[str]


def label_headings(reading: Reading) -> Wanted:
    named = reading.finding_columns or [reading.column("label")]
    return Wanted(tuple(named) if named[0] else USUAL_HEADINGS["label"])


def roles_in(table: Joined, reading: Reading) -> Roles:
    headings = table.headings
    dropped = set(map(column_key, reading.data.drop_columns))
    reading.check_has_named(table.name, headings)
    places = reading.find_findings(table.name, headings) or [
        reading.find(table.name, headings, "label")
    ]
    labels = [headings[place] for place in places if place is not None]
    named = {}
    for meaning in ("site", "split", "group"):
        place = reading.find(table.name, headings, meaning)
        if place is not None:
            heading = headings[place]
            asked = bool(reading.column(meaning))
            if asked or (column_key(heading) not in dropped and not _is_an_arm(table, heading)):
                named[meaning] = heading
    taken = dropped | set(map(column_key, (*labels, *named.values())))
    # A site or a split that is only to be ignored is no feature either.
    ignored = {h for m in ("site", "split") if reading.column(m) == NONE for h in USUAL_HEADINGS[m]}
    features = [h for h in headings if column_key(h) not in taken and heading_key(h) not in ignored]
    return Roles(labels, named, features)


def _is_an_arm(table: Joined, heading: str) -> bool:
    """In a table, a column 'group' with a few values is a treatment or the like."""
    kinds = distinct(table.column(heading, everywhere=False))[0]
    return heading_key(heading) == "group" and len(kinds) < min(_FEWEST_GROUPS, len(table) / 4)


def prose_columns(table: Joined, features: list[str], reading: Reading) -> list[str]:
    columns = (Cells(h, *distinct(table.column(h, False)[:2000]), reading.data) for h in features)
    return [cells.heading for cells in columns if is_prose(cells)]


def text_column(table: Joined, features: list[str], reading: Reading) -> str:
    """The one that is named, or called text, or that alone holds prose."""
    has = f"It has: {some(table.headings, 20)}."
    named = reading.data.text_column
    if named not in ("", NONE):
        for heading in (h for h in table.headings if column_key(h) == column_key(named)):
            return heading
        raise InputError(f"data.text-column: {table.name} has no column '{named}'. {has}")
    plain = [heading for heading in features if heading_key(heading) == "text"]
    usual = [heading for heading in features if heading_key(heading) in TEXT_HEADINGS]
    found = plain or prose_columns(table, features, reading) or usual or features
    if len(found) != 1:
        raise InputError(f"Name the column of texts in {table.name} with data.text-column. {has}")
    return found[0]
