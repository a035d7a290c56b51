"""Examples that belong together, such as one patient's, and so never straddle two splits."""

import re
from collections.abc import Sequence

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
# In a Parquet file's metadata: its groups are numbered already, in the order in which to draw them.
RANKED = b"fedmeadow.ranked-groups"
_FEW = 10


def judge_column(
    origin: object, heading: str, values: Sequence[str], splits: Sequence[str], notes: list[str]
) -> list[str]:
    """A doubt, if a column that is not used looks like a group. A clean split makes it a note."""
    known = [value for value in values if value]
    distinct = set(known)
    key = heading_key(heading)
    is_unit = re.fullmatch(rf"({_UNITS})s?", key) or (
        re.search(_UNITS, key) and (looks_like_id(heading) or key.endswith("id"))
    )
    is_id = (looks_like_id(heading) and not key.endswith(("name", "code"))) or all(
        re.fullmatch(r"[^\W\d]+[-_ ]?\d{2,}", value) for value in distinct
    )
    fewest = 3 if is_unit else max(_FEW, len(known) / 20) if is_id else len(known)
    if not fewest <= len(distinct) < len(known):
        return []
    trained = {value for value, split in zip(values, splits, strict=True) if split == "train"}
    scored = {value for value, split in zip(values, splits, strict=True) if split != "train"}
    apart = scored - {""} and not distinct & trained & scored
    harm = "one group is both trained and tested on, and the scores are too high"
    if apart:
        harm = "the intervals are too narrow" + ", and data.validation divides groups" * bool(
            trained
        )
    said = (
        f"The column '{heading}' of {origin} {LOOKS_LIKE_A_GROUP}: {len(known):,} examples "
        f"share {len(distinct):,} values. If it is ignored, {harm}. "
        f'Set data.group-column = "{heading}", or "none" if it is none.'
    )
    if apart and trained:
        notes.append(said)
        return []
    return [said]


def number_groups(
    origin: str, groups: Sequence[str], sites: Sequence[str], train_count: int
) -> tuple[list[int], list[str]]:
    """Each example's group, as the row of its first example; and notes.

    A group may be a patient's name, and notes reach the report, so they quote none.
    """
    numbers = []
    firsts = dict[str, int]()
    written: dict[tuple[str, str], dict[str, None]] = {}  # a site's spellings of one number
    trained: dict[str, dict[str, str]] = {}  # where each group is trained on, and under which name
    doubtful: dict[str, None] = {}
    for row, group in enumerate(groups):
        site = class_key(sites[row]) if sites else ""
        key = number_key(group)
        (own := written.setdefault((site, key), {}))[class_key(group)] = None
        numbers.append(firsts.setdefault(next(iter(own)), row))
        if row < train_count:
            trained.setdefault(key, {}).setdefault(site, group)
        elif site in trained.get(key, ()):
            other = "" if len(own) == 1 else f", also written '{trained[key][site]}',"
            raise InputError(
                f"{origin} has the group '{group}'{other} in both its training and its test "
                f"split. Move it to one, or leave the splitting to FedMeadow with "
                f'data.split-column = "none". {WHAT_GROUPS_ARE}'
            )
        elif key in trained:  # sites may each count their patients from 1
            doubtful[group] = None
    notes = note_missing(origin, "group", groups)
    if doubtful:
        notes.append(
            f"Of the groups in {origin}, {len(doubtful):,} are tested at one site and trained on "
            "at another. If they are the same there, the scores are too high."
        )
    joined = sum(len(spellings) > 1 for spellings in written.values())
    if joined:
        notes.append(
            f"Of the groups in {origin}, {joined:,} are written in several ways, as 7 and 007 "
            "would be. Each is read as one group."
        )
    if len(firsts) < min(_FEW, len(groups)):
        notes.append(f"{origin} has only {len(firsts)} groups. {WHAT_GROUPS_ARE}")
    return numbers, notes
