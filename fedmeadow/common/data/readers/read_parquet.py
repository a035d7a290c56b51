"""Parquet in Hugging Face's layout: an image column of {bytes, path} and a label column."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.labels.groups import RANKED, judge_column
from fedmeadow.common.data.labels.packed import packed, unpacked
from fedmeadow.common.data.labels.several import only_labels, read_targets
from fedmeadow.common.data.labels.validation import labels_among
from fedmeadow.common.data.reading import NONE, USUAL, Reading
from fedmeadow.common.data.source import Source, Split, listed_classes
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import TEST, TRAIN, VALIDATION, usual_split
from fedmeadow.common.names.numbering import check_same_numbers, match_by_name
from fedmeadow.common.text import some

Files = list[ParquetFile]


def read_parquet(
    root: Path, paths: list[Path], labelled: bool = True, reading: Reading = USUAL
) -> Source:
    every = [ParquetFile(path, reading) for path in paths if path.suffix.lower() == ".parquet"]
    hidden = [file for file in _named(root, every, TEST) if labelled and _has_no_labels(file)]
    tables = [file for file in every if file not in hidden]
    splits = [tables] if reading.column("split") else _group(root, tables)
    if not labelled:
        return Source([""], _split(splits[0], np.zeros(sum(f.rows for f in splits[0]), int)))
    files = [file for split in splits for file in split]
    for file in files:
        reading.check_has_named(file.path, file.schema.names)
    listed, notes = listed_classes(root if root.is_dir() else root.parent)
    held = [f for f in _named(root, tables, VALIDATION) if f not in files]
    validation = None
    names, values = _labels(files, listed, notes)
    by_split = [[value for file in split for value in values[file]] for split in splits]
    targets = read_targets(root, by_split, names or None, reading)
    classes = targets.classes
    labels = targets.labels
    merged = targets.notes
    sites, groups = (_text(splits, meaning) for meaning in ("site", "group"))
    made = [
        replace(_split(own, labels[n]), sites=sites[n], groups=groups[n])
        for n, own in enumerate(splits)
    ]
    owners = [name for name, own in zip(("train", "test"), labels, strict=False) for _ in own]
    column = _text([files], "split")[0]
    if len(set(column)) > len(splits):
        owners = _splits_in_column(root, column, len(splits) == 1 and len(column) == len(owners))
        parts = (made[0].only([own == name for own in owners]) for name in ("train", "test", "val"))
        made = [part for n, part in enumerate(parts) if len(part.labels) or not n]
        validation = made.pop() if len(made) == 3 else None
    elif held:
        try:
            several = labels[0].ndim > 1
            own = (
                _findings_among(held, classes, listed, reading)
                if several
                else _among(held, classes, listed)
            )
            held_sites, held_groups = (_text([held], meaning)[0] for meaning in ("site", "group"))
            validation = replace(_split(held, own), sites=held_sites, groups=held_groups)
        except InputError as error:
            notes.append(f"The validation split is left out. {error}")
    unused = [file for file in tables if file not in files + held]
    for left, why in ((hidden, "since they have no labels"), (unused, "as neither train nor test")):
        notes += [f"Left out, {why}: {some(str(file.path) for file in left)}."] * bool(left)
    is_settled = groups[0] or reading.column("group") == NONE
    doubts = () if is_settled else _doubts(root, files, owners, notes)
    return Source(
        classes,
        made[0],
        made[1] if made[1:] else None,
        (*notes, *merged),
        ranked_groups=all(RANKED in (file.schema.metadata or {}) for file in files),
        validation=validation,
        doubts=doubts,
    )


def _has_no_labels(file: ParquetFile) -> bool:
    """Hugging Face gives a hidden test set the label -1."""
    if file.reading.finding_columns:
        return None in file.reading.find_findings(file.path, file.schema.names)
    labels = file.column(file.heading("label")) if file.has("label") else [None]
    return bool(labels) and all(label in (-1, None) for label in labels)


def _splits_in_column(root: Path, column: list[str], alone: bool) -> list[str]:
    if not alone:
        raise InputError(
            f"{root} has its splits in a column, and also in the names of its files. To go by the "
            "column, name it with data.split-column."
        )
    usual = {name: usual_split(name) for name in sorted(set(column))}
    for name in (name for name, split in usual.items() if not split):
        raise InputError(f"{root}: no split '{name}'. Choose from: train, validation, test.")
    return [usual[name] for name in column]


def _doubts(root: Path, files: Files, splits: list[str], notes: list[str]) -> tuple[str, ...]:
    doubts = []
    for heading in files[0].free_headings():
        if all(heading in file.schema.names for file in files):
            values = [str(v) * (v is not None) for file in files for v in file.column(heading)]
            doubts += judge_column(root, heading, values, splits, notes)
    return tuple(doubts)


def _labels(
    files: Files, listed: list[str] | None, notes: list[str]
) -> tuple[list[str], dict[ParquetFile, list[Any]]]:
    findings = files[0].reading.finding_columns
    if not findings:
        return _matched(files, "label", listed)
    read = {file: file.marks() for file in files}
    notes += dict.fromkeys(note for _, own in read.values() for note in own)
    return findings, {file: marks for file, (marks, _) in read.items()}


def _among(files: Files, classes: list[str], listed: list[str] | None) -> Array:
    values = []
    for file in files:
        names: dict[object, str] = {} if listed else dict(enumerate(file.stored_names("label")))
        values += [names.get(value, value) for value in only_labels(file.values("label"))]
    return labels_among(classes, values)


def _findings_among(
    files: Files, classes: list[str], listed: list[str] | None, reading: Reading
) -> Array:
    names, values = _labels(files, listed, [])
    several = replace(reading, data=reading.data.changed(task="multi-label"))
    own = read_targets(
        files[0].path, [[v for f in files for v in values[f]]], names or None, several
    )
    unknown = [name for name in own.classes if name not in classes]
    if unknown:
        raise InputError(f"No other split has the findings {some(unknown)}.")
    return unpacked(
        packed(own.labels[0]), True, list(map(classes.index, own.classes)), len(classes)
    )


def _named(root: Path, tables: Files, words: Sequence[str]) -> Files:
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])")
    return [file for file in tables if pattern.search(str(file.path.relative_to(root)).lower())]


def _group(root: Path, tables: Files) -> list[Files]:
    """The training files, then the test files if there are any."""
    test = _named(root, tables, ("test", "testing")) or _named(root, tables, TEST)
    train = [file for file in _named(root, tables, TRAIN) or tables if file not in test]
    if not train:
        raise InputError(f"{root} holds test files but no train-*.parquet.")
    return [split for split in (train, test) if split]


def _split(files: Files, labels: Array) -> Split:
    return Split(labels, lambda: (image for file in files for image in file.images()))


def _matched(
    files: Files, meaning: str, listed: list[str] | None = None
) -> tuple[list[str], dict[ParquetFile, list[Any]]]:
    """The names of a column's numbers, and each file's values in that one numbering."""
    values = {file: file.values(meaning) for file in files}
    stored = {file.path: file.stored_names(meaning) for file in files}
    if listed:
        check_same_numbers(stored, "Remove classes.txt to match them by name.")
        return listed, values
    names, renumbered = match_by_name(stored)
    for file in (file for file in files if file.path in renumbered):
        new = dict(enumerate(renumbered[file.path]))
        if any(isinstance(value, list) for value in values[file]):
            if list(new) != list(new.values()):
                raise InputError(f"{file.path} numbers its findings unlike the other files.")
            continue
        for value in (v for v in set(values[file]) if v not in new and not isinstance(v, str)):
            raise InputError(f"{file.path} holds the {meaning} {value}, and has no name for it.")
        values[file] = [new.get(value, value) for value in values[file]]
    return names, values


def _text(splits: list[Files], meaning: str) -> list[list[str]]:
    """By split, a column that need not be there."""
    files = [file for split in splits for file in split if file.has(meaning)]
    values = _matched(files, meaning)[1] if files else {}
    return [[str(value) for file in split for value in values.get(file, ())] for split in splits]
