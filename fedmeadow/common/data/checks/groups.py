"""Examples that belong together, such as one patient's, and so never straddle two splits."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from fedmeadow.common.data.groups.choose import Groups
from fedmeadow.common.data.listing import Listing, is_no_group
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key, note_missing, number_key

WHAT_GROUPS_ARE = (
    "A column 'group' names patients or the like, which are never split between training and "
    'test. If it means something else, such as a study arm, set data.group-column = "none".'
)
_FEW = 10
_DENSITY = 0.2  # of the numbers in their range are used, if patients are counted


def number_groups(
    listing: Listing, found: Groups, sites: Sequence[str | None], rows: list[int], train_count: int
) -> list[int]:
    """Return each example's group as the row of its first example, and refuse one on both sides.

    A group may be a patient's name, and notes reach the report, so they quote none.
    """
    cells = found.cells[: len(rows)]
    groups = [cell for cell in cells if cell is not None]
    if not groups:
        return list(range(len(cells)))
    if listing.ranked_groups and all(map(str.isdecimal, groups)):
        return list(np.unique(list(map(int, groups)), return_inverse=True)[1].tolist())
    numbers = []
    firsts: dict[str, int] = {}
    written: dict[tuple[str, str], dict[str, None]] = {}  # a site's spellings of one number
    trained: dict[str, dict[str, str]] = {}  # where each group is trained on, and under which name
    for row, group in enumerate(groups):
        site = class_key(sites[row] or "")
        key = number_key(group)
        spellings = written.setdefault((site, key), {})
        spellings[class_key(group)] = None
        numbers.append(firsts.setdefault(next(iter(spellings)), row))
        if row < train_count:
            trained.setdefault(key, {}).setdefault(site, group)
        elif site in trained.get(key, ()):
            other = "" if len(spellings) == 1 else f", also written '{trained[key][site]}',"
            named = f"the group '{group}'{other}"
            if found.from_headers:
                named = f"the patient of {listing.where(rows[row])}"
            raise InputError(
                f"{listing.name} has {named} in both its training and its test "
                f"split. Move it to one, or leave the splitting to FedMeadow with "
                f'data.split-column = "none". {WHAT_GROUPS_ARE}'
            )
    notices = listing.notices
    note_missing(listing.name, "group", groups, notices)
    joined = sum(len(spellings) > 1 for spellings in written.values())
    if joined:
        notices.note(
            f"Of the groups in {listing.name}, {joined:,} are written in several ways, as 7 and "
            "007 would be. Each is read as one group."
        )
    if len(firsts) < min(_FEW, len(groups)):
        notices.note(f"{listing.name} has only {len(firsts)} groups. {WHAT_GROUPS_ARE}")
    return numbers


def keys_of(cells: Sequence[str | None]) -> list[int]:
    """Return a hash of each group's name, or 0 for none, by which other sources' are matched."""
    keys: dict[str | None, int] = {}
    for name in _names(cells):
        digest = hashlib.blake2b(number_key(name).encode(errors="replace"), digest_size=7)
        keys[name] = int.from_bytes(digest.digest())
    return [keys.get(cell, 0) for cell in cells] if keys else []


def are_counted(cells: Sequence[str | None]) -> bool:
    """Say whether the groups are numbered one after another, as another site's may also be."""
    numbers = [re.findall(r"\d{1,18}", name) for name in _names(cells)]
    if not numbers or not all(numbers):
        return False
    last = [int(found[-1]) for found in numbers]
    return len(last) >= _DENSITY * (max(last) - min(last))


def _names(cells: Sequence[str | None]) -> list[str]:
    return [cell for cell in set(cells) if cell is not None and not is_no_group(cell)]
