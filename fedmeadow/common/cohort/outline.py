"""The rows of the table, which follow from the names that the sites give for their columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import BaseModel, Field, TypeAdapter

from fedmeadow.common.modalities.rows.cells.spellings import answer_key, may_differ, spelling_key
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES
from fedmeadow.common.names.spelling import column_key

LONGEST_NAME = 255
# The values of a column of yes and no, as it is written.
WORDS = ("yes", "no")
DIGITS = ("1", "0")
# A column of a few whole numbers is shown by value, as categories are, and trained on as a number.
Kind = Literal["numbers", "codes", "yes-no", "categories"]
_Text = Annotated[str, Field(max_length=LONGEST_NAME)]


class Name(NamedTuple):
    """One thing that a site says of a column. None of them is a figure.

    Attributes:
        column: The heading.
        is_target: Whether the column is the label.
        says: What the column holds; or that it is left out or suspected, or has a value or a code
            for a gap.
        text: The unit, or "yes" if that is written as a word; or the reason, or a value or a code
            that enough patients have there.
        place: Where the column stands in the site's table.
    """

    column: _Text
    is_target: bool
    says: Kind | Literal["nothing", "left out", "suspected", "value", "gap"]
    text: _Text = ""
    place: int = 0


NAME = TypeAdapter(Name)


class Variable(BaseModel, frozen=True):
    """A column as all sites describe it. `values` are those of any kind but numbers."""

    name: str
    kind: Kind
    is_target: bool = False
    units: list[str] = []  # as the sites' cells name them, the commonest first
    missing_codes: list[str] = []
    values: list[str] = Field([], max_length=MOST_CATEGORIES)

    @property
    def unit(self) -> str:
        """The unit of its numbers, if any site names one."""
        return next(filter(None, self.units), "")

    @property
    def key(self) -> tuple[bool, str]:
        """What the sites' columns are matched by."""
        return self.is_target, column_key(self.name)


class Outline(BaseModel, frozen=True):
    """The variables, the label's first, and the headings that are left out for each reason."""

    variables: list[Variable]
    left_out: dict[str, list[str]] = {}


def make_outline(holders: Mapping[Name, int], dropped: Sequence[str] = ()) -> Outline:
    """Return the outline, given how many sites have said each name, and what was `dropped`."""
    by_column: dict[tuple[bool, str], Counter[Name]] = {}
    for name, sites in sorted(holders.items()):
        by_column.setdefault((name.is_target, column_key(name.column)), Counter())[name] = sites
    variables = []
    left_out = {"the experiment drops them": list(dropped)} if dropped else {}
    for names in sorted(by_column.values(), key=_position):
        usual = _usual(names)
        reason = _why_left_out(names)
        if reason:
            left_out.setdefault(reason, []).append(usual.column)
        else:
            variables.append(_variable(usual, names))
    return Outline(variables=variables, left_out=left_out)


def _why_left_out(names: Counter[Name]) -> str:
    """One site's reason is enough, but a suspicion must be that of most sites."""
    holders = sum(sites for name, sites in names.items() if name.says in get_args(Kind))
    suspecting = sum(sites for name, sites in names.items() if name.says == "suspected")
    counted = ("left out", "suspected") if 2 * suspecting > holders else ("left out",)
    return next((name.text for name in names if name.says in counted), "")


def _usual(names: Counter[Name]) -> Name:
    """Return what the most sites say of the column as a whole."""
    return max(names, key=lambda name: (name.says not in ("value", "gap"), names[name]))


def _position(names: Counter[Name]) -> tuple[bool, int]:
    usual = _usual(names)
    return not usual.is_target, usual.place


def _variable(usual: Name, names: Counter[Name]) -> Variable:
    said = {name.says for name in names}
    by_sites = [name for name, _ in names.most_common()]
    values = _values([name.text for name in by_sites if name.says == "value"], "yes-no" in said)
    kind: Kind = "numbers"
    if "numbers" in said:
        values = []
    elif "categories" in said:
        kind = "categories"
    elif "codes" in said and values:
        kind = "codes"
    elif "yes-no" in said:
        kind = "yes-no"
        is_worded = any(name.says == "yes-no" and name.text for name in names)
        values = list(WORDS if is_worded else DIGITS)
    units = dict.fromkeys(name.text for name in by_sites if name.says in ("numbers", "codes"))
    return Variable(
        name=usual.column,
        kind=kind,
        is_target=usual.is_target,
        units=list(units),
        missing_codes=sorted({name.text for name in names if name.says == "gap"}),
        values=values,
    )


def _values(spellings: Sequence[str], are_answers: bool) -> list[str]:
    """Return one spelling of each value, given the sites' spellings with the commonest first."""
    alike: dict[str, list[str]] = {}
    for spelling in dict.fromkeys(spellings):
        key = answer_key(spelling) if are_answers else spelling_key(spelling)
        alike.setdefault(key, []).append(spelling)
    values = []
    for written in alike.values():
        if may_differ(written, alike) and not are_answers:
            values += written
        else:  # a site that has only yes and no names them 1 and 0, whatever it has written
            values.append(min(written, key=lambda spelling: spelling in DIGITS))
    return sorted(values, key=_in_order)[:MOST_CATEGORIES]


def _in_order(value: str) -> tuple[bool, int, str]:
    """Whole numbers come first, by their size."""
    is_number = value.removeprefix("-").isdecimal()
    return not is_number, int(value) if is_number else 0, value.casefold()
