"""Several labels an example: telling them from class names, and reading them as findings."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.labels.validation import labels_among
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.source import as_text, index_classes, name_labels
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key, means_missing, note_merged, tidy_name

MOST_FINDINGS = 1000
_BAR = r"\s*\|\s*"
_LISTED = re.compile(r"\[(.*)\]", re.DOTALL)
_JOINS = (r"\s*;\s*", r"\s*,\s*")
# These also stand within one name, such as "basal cell carcinoma" or the grade 3+4.
_SPACES = r"\s+"
_WEAK_JOINS = (r"\s*[+&/]\s*", r"\s+and\s+")
_NOTHING = re.compile(r"|none|no[ _-]?findings?")


@dataclass(frozen=True)
class Targets:
    classes: list[str]
    labels: list[Array]  # by split: a number an example, or a row of 0 and 1 with one a finding
    notes: list[str]


def read_targets(
    origin: Path | str,
    splits: list[list[object]],
    names: list[str] | None,
    reading: Reading,
    validation: list[object] | None = None,
) -> Targets:
    """The labels of the `splits`, then those of the `validation` split if there is one."""
    every = splits if validation is None else [*splits, validation]
    found = read_findings(origin, every, names, reading)
    if found:
        return found
    classes, labels, notes = name_labels(origin, list(map(only_labels, splits)), names)
    held = [] if validation is None else [labels_among(classes, only_labels(validation))]
    return Targets(classes, labels + held, notes)


def read_findings(
    origin: Path | str, splits: list[list[object]], names: list[str] | None, reading: Reading
) -> Targets | None:
    """None if each example has one label. `names` are those of numbers, or of a row's places."""
    values = [value for split in splits for value in split]
    if any(map(_is_vector, values)):
        rows = _rows_of_marks(origin, values)
        sizes = (
            [len(own) for own in values if isinstance(own, list)] if rows is None else rows.sum(1)
        )
        if not reading.several and set(sizes) == {1}:
            return None
        sets = _listed(origin, values, names) if rows is None else None
    elif reading.several or separator_in({v for v in values if isinstance(v, str)}, reading):
        rows = None
        sets = _separated(origin, values, names, reading)
    else:
        return None
    if reading.data.task == "single-label":
        raise InputError(f'{origin} has several labels an example, and data.task = "single-label".')
    classes, marks, notes = (
        _of_sets(origin, sets, names) if sets is not None else _of_rows(origin, rows, names)
    )
    nothing = int((~marks.any(1)).sum())
    if nothing:
        notes.append(f"{nothing:,} examples of {origin} have none of its findings.")
    return Targets(classes, np.split(marks, np.cumsum(list(map(len, splits)))[:-1]), notes)


def separator_in(labels: Collection[str], reading: Reading) -> str:
    """A pattern for what joins findings in these labels, or nothing if they are class names."""
    given = reading.data.label_separator
    if given:
        return _SPACES if given.isspace() else rf"\s*{re.escape(given.strip())}\s*"
    if reading.data.task == "single-label":
        return ""
    keys = set(map(class_key, labels))
    unknown = keys - reading.known_labels
    if any(re.search(r"\w\W*\|\W*\w|^\[.*,.*\]$", key) for key in unknown):
        return _BAR
    for join in _JOINS:
        if unknown & _joined(keys, join) or (reading.several and any(_splits(join, unknown))):
            return join
    return ""


def check_single_labels(origin: str, classes: Sequence[str], known: Collection[str]) -> None:
    """Each combination would become a class of its own, so a doubt is the user's to settle."""
    names = {class_key(name): name for name in classes}
    joined = {key for key in names if re.search(r"\w\s*\|\s*\w", key)}
    for join in (*_JOINS, _SPACES, *_WEAK_JOINS):
        joined |= _joined(names.keys(), join)
    for key in sorted(joined - set(known)):
        raise InputError(
            f"{origin} seems to join several labels, as in '{names[key]}'. If so, set "
            "data.label-separator to what stands between them. If that is one name, list all the "
            'classes in data.classes, or set data.task = "single-label".'
        )


def _splits(join: str, keys: Collection[str]) -> list[bool]:
    return [re.search(join, key) is not None for key in keys]


def _joined(keys: Collection[str], join: str) -> set[str]:
    parts = {key: set(re.split(join, key)) for key in keys}
    # More classes than words: they are combinations, even if no word ever stands alone.
    combined = join not in _WEAK_JOINS and len(keys) > len(set().union(*parts.values()))
    combined = combined and len(set(map(len, parts.values()))) > 1
    return {k for k, own in parts.items() if len(own) > 1 and (combined or own <= parts.keys())}


def _is_vector(value: object) -> bool:
    return isinstance(value, list)


def only_labels(values: list[object]) -> list[object]:
    """Each one's single label, which may stand alone in a list, or be the one mark of a row."""
    return [
        value
        if not isinstance(value, list)
        else value[0]
        if len(value) == 1
        else int(np.argmax(value))
        for value in values
    ]


def _rows_of_marks(origin: Path | str, values: list[object]) -> Array | None:
    """None if they list their findings, by name or number, in place of marking each."""
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) < len(values):
        raise InputError(f"{origin} has a list of labels for only some of its examples.")
    if len(set(map(len, lists))) > 1 or len(lists[0]) < 2:
        return None
    rows: Array = np.array(lists)
    if rows.dtype.kind not in "biuf" or rows.ndim != 2:
        return None
    odd = rows[~np.isin(rows, (0, 1))]
    if odd.size:
        if rows.dtype.kind != "f" and all(len(set(row)) == len(row) for row in lists):
            return None
        raise InputError(
            f"{origin} has {rows.shape[1]} labels an example, and one is {odd[0]:g}. Each must be "
            "0 or 1."
        )
    return rows.astype(np.uint8)


def _named(origin: Path | str, value: object, names: list[str] | None) -> str:
    if isinstance(value, str | bytes):
        return as_text(value)
    if not isinstance(value, int | float) or value not in range(len(names or ()) or MOST_FINDINGS):
        raise InputError(f"{origin} holds the label {value!r}, which names no finding.")
    return names[int(value)] if names else str(int(value))


def _listed(origin: Path | str, values: list[object], names: list[str] | None) -> list[list[str]]:
    return [[_named(origin, one, names) for one in own] for own in values if isinstance(own, list)]


def _separated(
    origin: Path | str, values: list[object], names: list[str] | None, reading: Reading
) -> list[list[str]]:
    """A tuple holds several cells of one example."""
    rows = (value if isinstance(value, tuple) else (value,) for value in values)
    cells = [[_named(origin, one, names) for one in row] for row in rows]
    distinct = {cell for own in cells for cell in own}
    join = separator_in(distinct, reading) or _BAR

    def findings(cell: str) -> list[str]:
        listed = _LISTED.fullmatch(cell)
        if listed:  # as Python and JSON print a list
            return [one.strip(" '\"") for one in listed[1].split(",")]
        return [] if _NOTHING.fullmatch(class_key(cell)) else re.split(join, cell)

    known = {cell: findings(cell) for cell in distinct}
    return [[name for cell in own for name in known[cell]] for own in cells]


def _of_sets(
    origin: Path | str, sets: list[list[str]], names: list[str] | None
) -> tuple[list[str], Array, list[str]]:
    spelt = {name for own in sets for name in own}
    spelt |= {name for name in names or () if not re.search(r"[|;,]", name)}
    spelt = {name for name in spelt if not _NOTHING.fullmatch(class_key(name))}
    for name in sorted(spelt):
        if means_missing(name) or re.search(r"[\0-\x08\n-\x1f]", name):
            raise InputError(f"{origin}: {name!r} is no finding. Mend or remove those examples.")
    classes, index = index_classes(spelt)
    _check_count(origin, len(classes))
    marks = np.zeros((len(sets), len(classes)), np.uint8)
    for row, own in enumerate(sets):
        marks[row, [index[name] for name in own if name in index]] = 1
    return classes, marks, note_merged(origin, "finding", index)


def _of_rows(
    origin: Path | str, rows: Array | None, names: list[str] | None
) -> tuple[list[str], Array, list[str]]:
    assert rows is not None
    count = rows.shape[1]
    _check_count(origin, count)
    if names and len(names) != count:
        raise InputError(f"{origin} has {count} labels an example, and names {len(names)}.")
    return list(map(tidy_name, names or map(str, range(count)))), rows, []


def _check_count(origin: Path | str, count: int) -> None:
    if not 0 < count <= MOST_FINDINGS:
        raise InputError(f"{origin} has {count:,} findings. It needs 1 to {MOST_FINDINGS:,}.")
