"""From the clients' summaries of their columns to one encoding. No row is needed."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.tables.checks.site_differences import Holders, differences
from fedmeadow.common.modalities.tables.spec import ONE_EACH, Column, ColumnSummary, within_limit
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES
from fedmeadow.common.names.spelling import category_key, column_key, misspellings
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.text import some

_DROP = "list it in data.drop-columns"
_UNUSABLE = {
    "identifiers": "they identify rows",
    "patients": "they name patients, unless data.category-columns or data.number-columns "
    "lists them",
    "dates": "they hold dates, which you can turn into ages or spans of days",
    "prose": "they hold free text, on which data.text-column trains instead",
    "many categories": f"they have over {MOST_CATEGORIES:,} categories, or one for every other row",
}
_TOO_RARE = (
    f"no client has {FLOOR} patients with a value, or with one of their categories, and "
    "data.columns does not declare them"
)
_RARE_ROWS = FLOOR / 2  # are taken to be behind a client's rare values
_CONSTANT = "they never vary"
_HARMLESS = (_CONSTANT, _UNUSABLE["identifiers"], _UNUSABLE["patients"])
_REMARKS = {
    "gives the label away": "alone tells the label of nearly every training row. If it is not "
    f"known at the time of a prediction, the scores are too high: {_DROP}.",
    "never repeats": f"is unique in every row. If it is an identifier, {_DROP}.",
    "leading zeros": "has leading zeros, and is read as numbers. If those are codes, list it in "
    "data.category-columns.",
    "sentinel": "holds a number such as 999 or -999, far from its others. If that means that the "
    "value is not known, list it in data.missing.",
}


def agree_on_columns(
    summaries: Mapping[str, Sequence[ColumnSummary]],
    strict: bool,
    has_sites: bool,
    notices: Notices,
) -> tuple[Column, ...]:
    """Return the encoding that follows from the summaries of each client.

    Only sites are held against each other, since dealt clients differ on purpose.
    """
    by_key: dict[str, dict[str, ColumnSummary]] = {}
    for client in sorted(summaries):
        for summary in summaries[client]:
            by_key.setdefault(column_key(summary.name), {})[client] = summary
    said = Notices()
    columns = []
    left_out = dict[str, list[str]]()
    for key, holders in sorted(by_key.items()):
        name = next(iter(holders.values())).name
        held = {summary.holds for summary in holders.values()}
        _check_one_type(name, holders)
        if _names_patients(holders):
            held.add("patients")
        unusable = sorted(held & _UNUSABLE.keys())
        if unusable:
            left_out.setdefault(_UNUSABLE[unusable[0]], []).append(name)
            continue
        lacking = sorted(summaries.keys() - holders.keys())
        if lacking:
            others = [other for other, held_by in by_key.items() if lacking[0] in held_by]
            said.caveat(_lacked(name, lacking, misspellings(key, others), strict))
        flagged = bool(lacking) or any(map(_has_gaps, holders.values()))
        column = (_of_categories if "categories" in held else _of_numbers)(name, holders, flagged)
        if isinstance(column, str):
            left_out.setdefault(column, []).append(name)
            continue
        columns.append(column)
        said.caveat(*_remarks(name, holders))
        if has_sites:
            said.caveat(*differences(name, holders))
    for reason, names in left_out.items():
        say = said.note if reason in _HARMLESS else said.caveat
        say(f"These columns are left out, since {reason}: {some(names, 20)}.")
    if not columns:
        reasons = said.texts(Severity.NOTE) + said.texts(Severity.CAVEAT)
        why = " ".join(reasons) or "The table has no features."
        raise InputError(f"No column is left to train on. {why}")
    notices.extend(said)
    return within_limit(columns)


def _names_patients(holders: Holders) -> bool:
    """At a small site, even an age may tell the patients apart, so most rows must say so."""
    rows = {True: 0, False: 0}
    for summary in holders.values():
        rows[ONE_EACH in summary.remarks] += summary.known + summary.missing
    return rows[True] > rows[False]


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
            "Write it in one way, or list it in data.category-columns or data.drop-columns."
        )


def _lacked(name: str, lacking: list[str], near: list[str], strict: bool) -> str:
    fault = f"The column '{name}' is lacking at {some(lacking)}."
    fault += f" Is it '{near[0]}' there?" if near else ""
    if strict:
        raise InputError(
            f"{fault} Columns are matched by name. Rename or add it, {_DROP}, or set "
            "data.strict = false to read it as missing there."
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
    unit = max(summary.unit for summary in summaries)
    reported = [_with_rare_answers(summary) for summary in summaries if summary.sums]
    if not reported:
        if yes_no and withholding:
            return Column(name=name, mean=0.5, scale=0.5, flagged=flagged, yes_no=True)
        if unit:
            return Column(name=name, mean=unit, scale=unit, flagged=flagged)
        return _CONSTANT if all(summary.holds == "nothing" for summary in summaries) else _TOO_RARE
    count, total, squares = map(math.fsum, zip(*reported, strict=True))
    mean = total / count
    variance = squares / count - mean**2
    if variance > max(1e-14 * mean**2, 1e-60):  # beyond rounding
        scale = math.sqrt(variance)
    elif withholding:  # it varies only in what the clients have withheld
        share = min(withholding * _RARE_ROWS / count, 0.5)
        scale = (unit or 1.0) * math.sqrt(share * (1 - share))
    elif flagged:
        scale = max(abs(mean), 1.0)
    else:
        return _CONSTANT
    return Column(name=name, mean=mean, scale=scale, flagged=flagged, yes_no=yes_no)


def _with_rare_answers(summary: ColumnSummary) -> tuple[float, float, float]:
    """Return its count and its sums, with a guess at the yeses or noes that it has withheld."""
    assert summary.sums is not None
    total, squares = summary.sums
    if summary.holds == "yes-no" and summary.has_rare_values:
        total += -_RARE_ROWS if total else _RARE_ROWS
        squares = total
    return summary.known, total, squares


def _of_categories(name: str, holders: Holders, flagged: bool) -> Column | str:
    """Return the column, or why it is left out."""
    counts = Counter[str]()
    shown = {"0": "no", "1": "yes"}
    for summary in reversed(list(holders.values())):
        for category, count in summary.categories.items():
            counts[category_key(category)] += count
            shown[category_key(category)] = category
        if summary.holds == "yes-no" and summary.sums:  # this site has seen no third answer
            answers = {"1": round(summary.sums[0]), "0": summary.known - round(summary.sums[0])}
            counts.update({key: n for key, n in answers.items() if n >= FLOOR})
    if not counts:
        return _TOO_RARE
    rare_rows = sum(_RARE_ROWS for summary in holders.values() if summary.has_rare_values)
    rows = rare_rows + sum(summary.known + summary.missing for summary in holders.values())
    has_rare_gaps = any(summary.has_rare_gaps for summary in holders.values())
    if max(counts.values()) == rows and not has_rare_gaps:
        return _CONSTANT
    keys = sorted(counts)
    if len(keys) > MOST_CATEGORIES:
        return _UNUSABLE["many categories"]
    return Column(
        name=name,
        categories=tuple(shown[key] for key in keys),
        shares=tuple(counts[key] / rows for key in keys),
        flagged=flagged,
    )
