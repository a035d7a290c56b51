"""Examples that belong together, such as one patient's, and so never straddle two splits."""

import re
from collections.abc import Sequence

import numpy as np

from fedmeadow.common.data.listing import Listing
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import heading_key, looks_like_id
from fedmeadow.common.names.spelling import class_key, note_missing, number_key

WHAT_GROUPS_ARE = (
    "A column 'group' names patients or the like, which are never split between training and "
    'test. If it means something else, such as a study arm, set data.group-column = "none".'
)
LOOKS_LIKE_A_GROUP = "looks like a group"
_UNITS = (
    "patient|subject|lesion|case|person|participant|slide|specimen|animal|study|exam|video|mrn|pid"
)
_FEW = 10


def check_spare_columns(listing: Listing, rows: list[int], train_count: int) -> None:
    """Add a doubt for each unused column that looks like a group. A clean split makes it a note."""
    for origin, heading, column in listing.spare_columns():
        cells = [column[row] for row in rows]
        known = list(filter(None, cells))
        if not _names_groups(heading, known):
            continue
        trained = set(cells[:train_count]) - {""}
        scored = set(cells[train_count:]) - {""}
        is_apart = bool(scored) and trained.isdisjoint(scored)
        if not is_apart:
            harm = "one group is both trained and tested on, and the scores are too high"
        elif trained:
            harm = "the intervals are too narrow, and data.validation divides groups"
        else:
            harm = "the intervals are too narrow"
        tell = listing.notices.note if is_apart and trained else listing.notices.doubt
        tell(
            f"The column '{heading}' of {origin} {LOOKS_LIKE_A_GROUP}: {len(known):,} examples "
            f"share {len(set(known)):,} values. If it is ignored, {harm}. "
            f'Set data.group-column = "{heading}", or "none" if it is none.'
        )


def _names_groups(heading: str, cells: list[str]) -> bool:
    distinct = set(cells)
    key = heading_key(heading)
    is_id = looks_like_id(heading)
    if re.fullmatch(rf"({_UNITS})s?", key) or (
        re.search(_UNITS, key) and (is_id or key.endswith("id"))
    ):
        return 3 <= len(distinct) < len(cells)
    is_named_id = is_id and not key.endswith(("name", "code"))
    if is_named_id or all(re.fullmatch(r"[^\W\d]+[-_ ]?\d{2,}", cell) for cell in distinct):
        return max(_FEW, len(cells) / 20) <= len(distinct) < len(cells)
    return False


def number_groups(
    listing: Listing, cells: Sequence[str | None], sites: Sequence[str | None], train_count: int
) -> list[int]:
    """Return each example's group as the row of its first example, and refuse one on both sides.

    A group may be a patient's name, and notes reach the report, so they quote none.
    """
    groups = [cell for cell in cells if cell is not None]
    if not groups:
        return list(range(len(cells)))
    if listing.ranked_groups and all(map(str.isdecimal, groups)):
        return list(np.unique(list(map(int, groups)), return_inverse=True)[1].tolist())
    numbers = []
    firsts: dict[str, int] = {}
    written: dict[tuple[str, str], dict[str, None]] = {}  # a site's spellings of one number
    trained: dict[str, dict[str, str]] = {}  # where each group is trained on, and under which name
    doubtful = set()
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
            raise InputError(
                f"{listing.name} has the group '{group}'{other} in both its training and its test "
                f"split. Move it to one, or leave the splitting to FedMeadow with "
                f'data.split-column = "none". {WHAT_GROUPS_ARE}'
            )
        elif key in trained:  # sites may each count their patients from 1
            doubtful.add(group)
    notices = listing.notices
    note_missing(listing.name, "group", groups, notices)
    if doubtful:
        notices.note(
            f"Of the groups in {listing.name}, {len(doubtful):,} are tested at one site and "
            "trained on at another. If they are the same there, the scores are too high."
        )
    joined = sum(len(spellings) > 1 for spellings in written.values())
    if joined:
        notices.note(
            f"Of the groups in {listing.name}, {joined:,} are written in several ways, as 7 and "
            "007 would be. Each is read as one group."
        )
    if len(firsts) < min(_FEW, len(groups)):
        notices.note(f"{listing.name} has only {len(firsts)} groups. {WHAT_GROUPS_ARE}")
    return numbers
