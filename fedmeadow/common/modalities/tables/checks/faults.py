"""What a check finds in a column, and what becomes of that."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import ColumnError
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices

ENOUGH = 10  # rows, to say anything of a site's column
_MOST_SHOWN = 4


@dataclass(frozen=True)
class Fault:
    """Something that is wrong with a column.

    Attributes:
        column: The column's name.
        text: What was found, and where.
        cure: How to put it right. Without one the fault is a caveat, and refuses nothing.
        settled_by: The field of the column's entry in `data.columns` that says that it is real.
    """

    column: str
    text: str
    cure: str = ""
    settled_by: Literal["differs", "known_beforehand"] = "differs"

    def in_full(self) -> str:
        """Return the finding, its cure, and the key with which to go on."""
        if not self.cure:
            return self.text
        entry = as_toml({"name": self.column, self.settled_by.replace("_", "-"): True})
        case = "it really differs" if self.settled_by == "differs" else "it is known by then"
        return f"{self.text} {self.cure} If {case}, add {entry} to data.columns."


def unsettled(faults: Iterable[Fault], data: Data) -> list[Fault]:
    """Return the faults of which `data.columns` does not say that they are real."""
    stated = data.stated()
    return [
        fault
        for fault in faults
        if not getattr(stated.get(column_key(fault.column)), fault.settled_by, False)
    ]


def settle(faults: Iterable[Fault], data: Data, notices: Notices) -> None:
    """Refuse the faults that have a cure, and make caveats of the others.

    One that the user has declared real is passed over. Unless `data.strict`, all are caveats.
    """
    refused = []
    for fault in unsettled(faults, data):
        if fault.cure and data.strict and not data.as_0_3:
            refused.append(fault.in_full())
        else:
            notices.caveat(fault.in_full())
    if len(refused) > _MOST_SHOWN:
        more = len(refused) - _MOST_SHOWN
        refused[_MOST_SHOWN:] = [f"There are {more} more. With data.strict = false, all go on."]
    if refused:
        raise ColumnError("\n".join(refused))


def mapping_line(site: str, column: str, change: Mapping[str, object]) -> str:
    """Return a setting of `data.mapping` that makes this change, ready to be pasted."""
    place = {"site": site} if site else {}
    return f"data.mapping = [{as_toml({**place, 'column': column, **change})}]"


def as_toml(value: object) -> str:
    """Return a value, or a table of values, as TOML writes it on one line."""
    if not isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    pairs = []
    for key, inner in value.items():
        is_bare = key.isascii() and key.replace("-", "").isalnum()
        pairs.append(f"{key if is_bare else as_toml(key)} = {as_toml(inner)}")
    return f"{{ {', '.join(pairs)} }}"
