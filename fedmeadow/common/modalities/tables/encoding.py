"""From the clients' summaries of their columns to one encoding. No row is needed."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from fedmeadow.common.config.columns import Declared
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.rows.cells.codes import USUAL_CODES
from fedmeadow.common.modalities.rows.cells.rules import numbers_among, one_decimal
from fedmeadow.common.modalities.rows.cells.spellings import answer_key, may_differ, spelling_key
from fedmeadow.common.modalities.rows.cells.units import factor_between
from fedmeadow.common.modalities.tables.spec import (
    FURTHEST,
    LEFT_OUT,
    ONE_EACH,
    Column,
    ColumnSummary,
    Holders,
    declared_column,
    within_limit,
)
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES
from fedmeadow.common.names.spelling import category_key, column_key, misspellings
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.text import some

_DROP = "list it in data.drop-columns"
_TOO_RARE = (
    f"no client has {FLOOR} patients with a value, or with one of their categories, and "
    "data.columns does not declare them"
)
_RARE_ROWS = FLOOR / 2  # are taken to be behind a client's rare values
_CONSTANT = "they never vary"
# The account of the data lists these, and nothing more need be said.
_HARMLESS = (
    _CONSTANT,
    LEFT_OUT["dates"],
    LEFT_OUT["bookkeeping"],
    LEFT_OUT["identifiers"],
    LEFT_OUT["patients"],
)
_REMARKS = {
    "never repeats": f"is unique in every row. If it is an identifier, {_DROP}.",
    "leading zeros": "has leading zeros, and is read as numbers. If those are codes, list it in "
    "data.category-columns.",
}
_SURELY_CODES = (-999.0, -9999.0, -99_999.0, -999_999.0)
_FAR = 4.0  # deviations from the mean


def agree_on_columns(
    summaries: Mapping[str, Sequence[ColumnSummary]],
    data: Data,
    notices: Notices,
) -> tuple[tuple[Column, ...], dict[str, str]]:
    """Return the columns that follow from each client's summaries, and why others are left out."""
    by_key: dict[str, dict[str, ColumnSummary]] = {}
    for client in sorted(summaries):
        for summary in summaries[client]:
            by_key.setdefault(column_key(summary.name), {})[client] = summary
    stated = data.stated()
    said = Notices()
    columns = []
    left_out = {}
    for key in sorted(by_key):
        holders: Holders = by_key[key]
        [(name, _)] = Counter(summary.name for summary in holders.values()).most_common(1)
        if not data.as_0_3:
            holders = _with_small_sites_outvoted(holders)
        _check_one_type(name, holders)
        held = {summary.holds for summary in holders.values()}
        if _names_patients(holders):
            held.add("patients")
        unusable = sorted(held & LEFT_OUT.keys())
        if unusable:
            left_out[name] = LEFT_OUT[unusable[0]]
            continue
        lacking = sorted(summaries.keys() - holders.keys())
        if lacking:
            others = [other for other, held_by in by_key.items() if lacking[0] in held_by]
            said.caveat(_lacked(name, lacking, misspellings(key, others), data.strict))
        entry = stated.get(key) or Declared(name=name)
        column = _agree_on_column(name, holders, entry, data, bool(lacking), said)
        if isinstance(column, str):
            left_out[name] = column
            continue
        columns.append(column)
        said.caveat(*_remarks(name, holders))
    for reason in dict.fromkeys(left_out.values()):
        names = [name for name, why in left_out.items() if why == reason]
        if reason not in _HARMLESS or not columns:
            said.caveat(f"These columns are left out, since {reason}: {some(names, 20)}.")
    if not columns:
        reasons = said.texts(Severity.NOTE) + said.texts(Severity.CAVEAT)
        why = " ".join(reasons) or "The table has no features."
        raise InputError(f"No column is left to train on. {why}")
    notices.extend(said)
    return within_limit(columns), left_out


def on_spellings(categories: Iterable[tuple[str, Collection[str]]]) -> list[str]:
    """Return a sentence for each column in which one of these categories has several spellings."""
    merged = dict[str, set[str]]()
    for name, spellings in categories:
        if len(spellings) > 1:
            merged.setdefault(name, set()).add(" and ".join(map(repr, sorted(spellings))))
    return [
        f"In the column '{name}', these are read as one: {some(sorted(alike), separator='; ')}. "
        "If they differ, give its categories in data.columns."
        for name, alike in merged.items()
    ]


def _agree_on_column(
    name: str, holders: Holders, entry: Declared, data: Data, is_lacking: bool, notices: Notices
) -> Column | str:
    """Return the column with the rules for its cells, or why it is left out."""
    flagged = is_lacking or any(map(_has_gaps, holders.values()))
    column: Column | str
    if entry.range or entry.categories:
        column = declared_column(entry, data)
    elif any(summary.holds == "categories" for summary in holders.values()):
        column = _of_categories(name, holders, flagged, data.as_0_3, notices)
    else:
        column = _of_numbers(name, holders, flagged)
    if isinstance(column, str):
        return column
    if data.as_0_3:
        return column.model_copy(update={"as_0_3": True, "measured": False})
    answers = any(summary.answers for summary in holders.values())
    stated = {"missing": tuple(entry.missing), "differs": entry.differs}
    column = column.model_copy(update=stated | {"answers": answers or column.answers})
    if column.categories:
        return column
    decimal = one_decimal(summary.decimal for summary in holders.values())
    unit = entry.unit or _one_unit(name, holders, data.strict, notices)
    column = column.model_copy(update={"decimal": decimal, "unit": unit})
    return _with_codes(column, holders, entry, notices)


def _one_unit(name: str, holders: Holders, strict: bool, notices: Notices) -> str | None:
    """Return the unit that the clients' cells name, and refuse it if they differ."""
    by_unit = dict[str, list[str]]()
    for client, summary in holders.items():
        if summary.unit is not None:
            same = (unit for unit in by_unit if factor_between(summary.unit, unit) == 1)
            by_unit.setdefault(next(same, summary.unit), []).append(client)
    if len(by_unit) < 2:
        is_yes_no = any(summary.holds == "yes-no" for summary in holders.values())
        return next(iter(by_unit), "" if is_yes_no else None)
    named = sorted(filter(None, by_unit))
    where = [f"{unit or 'no unit'} at {some(clients)}" for unit, clients in by_unit.items()]
    fault = (
        f"The column '{name}' has {some(where, separator=', and ')}. Add "
        f'{{ name = {_quoted(name)}, unit = "{named[0]}" }} to data.columns. Metric units are '
        "then converted, and a number without a unit is taken to be in that one."
    )
    if strict or len(named) > 1:
        raise InputError(fault)
    notices.caveat(fault)
    return named[0]


def _with_codes(column: Column, holders: Holders, entry: Declared, notices: Notices) -> Column:
    """Add the numbers that mean "not known": those that clients name, and far ones like them."""
    found = sorted({code for summary in holders.values() for code in summary.missing_codes})
    if found:
        notices.note(
            f"In the column '{column.name}', {some(found)} lies far from the other values, so it "
            f"is read as missing. If it is a value, add {{ name = {_quoted(column.name)}, real = "
            f"[{', '.join(found)}] }} to data.columns."
        )
    # A code of a few patients is not named, so then every usual one is stored.
    has_rare_codes = any(summary.has_rare_codes for summary in holders.values())
    codes, far = (USUAL_CODES, _FAR) if has_rare_codes else (_SURELY_CODES, FURTHEST)
    settled = [*entry.real, *numbers_among(found)]
    is_far = [code for code in codes if abs(code - column.mean) > far * column.scale]
    far_codes = tuple(code for code in is_far if code not in settled)
    return column.model_copy(update={"missing": (*column.missing, *found), "far_codes": far_codes})


def _with_small_sites_outvoted(holders: Holders) -> Holders:
    """Among a few rows, any values seldom repeat. Such a site is taken to have reported nothing."""
    unique = {
        client: summary
        for client, summary in holders.items()
        if summary.holds in ("identifiers", "many categories")
    }
    others = [summary for client, summary in holders.items() if client not in unique]
    if sum(s.known for s in others) <= sum(s.missing for s in unique.values()):
        return holders
    blanks = {client: ColumnSummary(name=s.name, holds="nothing") for client, s in unique.items()}
    return {**holders, **blanks}


def _names_patients(holders: Holders) -> bool:
    """At a small site, even an age may tell the patients apart, so most rows must say so."""
    rows = {True: 0, False: 0}
    for summary in holders.values():
        rows[ONE_EACH in summary.remarks] += summary.known + summary.missing
    return rows[True] > rows[False]


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _has_gaps(summary: ColumnSummary) -> bool:
    return bool(summary.missing) or summary.has_rare_gaps


def _check_one_type(name: str, holders: Holders) -> None:
    words, numbers = (
        [client for client, summary in holders.items() if summary.holds in kinds]
        for kinds in (("categories", "many categories", "prose", "dates"), ("numbers",))
    )
    if words and numbers:
        raise InputError(
            f"The column '{name}' holds text at {some(words)}, and numbers at {some(numbers)}. "
            "Give one kind the other's values in data.mapping, or list it in data.category-columns "
            "or data.drop-columns."
        )


def _lacked(name: str, lacking: list[str], near: list[str], strict: bool) -> str:
    fault = f"The column '{name}' is lacking at {some(lacking)}."
    fault += f" Is it '{near[0]}' there?" if near else ""
    if strict:
        raise InputError(
            f"{fault} Columns are matched by name. Give its other heading in data.mapping, "
            f"{_DROP}, or set data.strict = false to read it as missing there."
        )
    return f"{fault} It is read as missing there."


def _remarks(name: str, holders: Holders) -> list[str]:
    said = []
    for remark, text in _REMARKS.items():
        at = [client for client, summary in holders.items() if remark in summary.remarks]
        if at:
            where = f" at {some(at)}" if len(at) < len(holders) else ""
            said.append(f"The column '{name}'{where} {text}")
    return said


def _of_numbers(name: str, holders: Holders, flagged: bool) -> Column | str:
    """Return the column, or why it is left out."""
    summaries = list(holders.values())
    yes_no = all(summary.holds in ("yes-no", "nothing") for summary in summaries)
    withholding = sum(summary.has_rare_values for summary in summaries)
    magnitude = max(summary.magnitude for summary in summaries)
    reported = [_with_rare_answers(summary) for summary in summaries if summary.sums]
    if not reported:
        if yes_no and withholding:
            return Column(name=name, mean=0.5, scale=0.5, flagged=flagged, yes_no=True)
        if magnitude:
            return Column(name=name, mean=magnitude, scale=magnitude, flagged=flagged)
        return _CONSTANT if all(summary.holds == "nothing" for summary in summaries) else _TOO_RARE
    count, total, squares = map(math.fsum, zip(*reported, strict=True))
    mean = total / count
    variance = squares / count - mean**2
    varies = variance > max(1e-14 * mean**2, 1e-60)  # beyond rounding
    if varies:
        scale = math.sqrt(variance)
    elif withholding:  # it varies only in what the clients have withheld
        share = min(withholding * _RARE_ROWS / count, 0.5)
        scale = (magnitude or 1.0) * math.sqrt(share * (1 - share))
    elif flagged:
        scale = max(abs(mean), 1.0)
    else:
        return _CONSTANT
    return Column(
        name=name, mean=mean, scale=scale, flagged=flagged, yes_no=yes_no, measured=varies
    )


def _with_rare_answers(summary: ColumnSummary) -> tuple[float, float, float]:
    """Return its count and its sums, with a guess at the yeses or noes that it has withheld."""
    assert summary.sums is not None
    total, squares = summary.sums
    if summary.holds == "yes-no" and summary.has_rare_values:
        total += -_RARE_ROWS if total else _RARE_ROWS
        squares = total
    return summary.known, total, squares


def key_of_categories(holders: Holders) -> Callable[[str], str]:
    """Return the key by which the clients' categories are the same."""
    names = {name for summary in holders.values() for name in summary.categories}
    by_key = dict[str, set[str]]()
    for name in names:
        by_key.setdefault(spelling_key(name), set()).add(name)
    apart = set()
    if any("spelling counts" in summary.remarks for summary in holders.values()):
        apart = {key for key, alike in by_key.items() if may_differ(alike, by_key)}
    # Where one client has only yes and no, its words meet the others', unless those are several.
    has_answers = any(summary.answers for summary in holders.values())
    only_answers = all(summary.answers for summary in holders.values() if summary.categories)
    are_single = len(set(map(answer_key, by_key))) == len(by_key)
    key_of = answer_key if only_answers or (has_answers and are_single) else spelling_key
    return lambda name: f"{key_of(name)}\0{name}" if spelling_key(name) in apart else key_of(name)


def _of_categories(
    name: str, holders: Holders, flagged: bool, as_0_3: bool, notices: Notices
) -> Column | str:
    """Return the column, or why it is left out."""
    key_of = category_key if as_0_3 else key_of_categories(holders)
    counts = Counter[str]()
    shown = {key_of("no"): "no", key_of("yes"): "yes"}
    spellings = dict[str, set[str]]()
    for summary in reversed(list(holders.values())):
        for category, count in summary.categories.items():
            counts[key_of(category)] += count
            shown[key_of(category)] = category
            spellings.setdefault(key_of(category), set()).add(category)
        if summary.holds == "yes-no" and summary.sums:  # this site has seen no third answer
            yeses = round(summary.sums[0])
            answers = {key_of("yes"): yeses, key_of("no"): summary.known - yeses}
            counts.update({key: n for key, n in answers.items() if n >= FLOOR})
    notices.note(*on_spellings((name, alike) for alike in spellings.values()))
    if not counts:
        return _TOO_RARE
    rare_rows = sum(_RARE_ROWS for summary in holders.values() if summary.has_rare_values)
    rows = rare_rows + sum(summary.known + summary.missing for summary in holders.values())
    has_rare_gaps = any(summary.has_rare_gaps for summary in holders.values())
    if max(counts.values()) == rows and not has_rare_gaps:
        return _CONSTANT
    keys = sorted(counts, key=lambda key: (category_key(shown[key]), key))
    if len(keys) > MOST_CATEGORIES:
        return LEFT_OUT["many categories"]
    return Column(
        name=name,
        categories=tuple(shown[key] for key in keys),
        shares=tuple(counts[key] / rows for key in keys),
        flagged=flagged,
    )
