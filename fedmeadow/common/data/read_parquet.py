"""Parquet in Hugging Face's layout: an image column of {bytes, path} and a label column."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedmeadow.common.data.columns import TEST, TRAIN, VALIDATION, find_column
from fedmeadow.common.data.groups import RANKED
from fedmeadow.common.data.numbering import check_same_numbers, match_by_name
from fedmeadow.common.data.source import (
    RawImage,
    Source,
    Split,
    listed_classes,
    name_labels,
)
from fedmeadow.common.data.validation import labels_among
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import some


def read_parquet(root: Path, files: list[Path], labelled: bool = True) -> Source:
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    splits, unused = _group(root, tables)
    if not labelled:
        return Source([""], _split(splits[0], np.zeros(sum(map(_count_rows, splits[0])), int)))
    files = [file for split in splits for file in split]
    if len({str(v) for f in files if _has(f, "split") for v in _values(f, "split")}) > len(splits):
        raise InputError(
            f"{root} has its splits in a column. Save them as train.parquet and test.parquet."
        )
    listed, notes = listed_classes(root if root.is_dir() else root.parent)
    names, values = _matched(files, "label", listed)
    by_split = [[value for file in split for value in values[file]] for split in splits]
    classes, labels, merged = name_labels(root, by_split, names or None)
    sites, groups = (_text(splits, meaning) for meaning in ("site", "group"))
    train, *test = (
        replace(_split(own, labels[n]), sites=sites[n], groups=groups[n])
        for n, own in enumerate(splits)
    )
    held = [file for file in _named(root, unused, VALIDATION) if test]
    try:
        validation = _validation(held, classes, bool(listed)) if held else None
    except InputError as error:
        validation = None
        notes.append(f"The validation split is left out. {error}")
    if unused := [file for file in unused if file not in held]:
        notes.append(f"Left out, as neither train nor test: {some(map(str, unused))}.")
    ranked = all(RANKED in _metadata(file) for file in files)
    return Source(
        classes,
        train,
        test[0] if test else None,
        (*notes, *merged),
        ranked_groups=ranked,
        validation=validation,
    )


def _validation(files: list[Path], classes: list[str], listed: bool) -> Split:
    values = []
    for file in files:
        names = {} if listed else dict(enumerate(stored_names(file, "label")))
        values += [names.get(value, value) for value in _values(file, "label")]
    sites, groups = (_text([files], meaning)[0] for meaning in ("site", "group"))
    return replace(_split(files, labels_among(classes, values)), sites=sites, groups=groups)


def _named(root: Path, tables: list[Path], words: Sequence[str]) -> list[Path]:
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])")
    return [file for file in tables if pattern.search(str(file.relative_to(root)).lower())]


def _group(root: Path, tables: list[Path]) -> tuple[list[list[Path]], list[Path]]:
    """The training files, then the test files if there are any; and the rest."""
    test = _named(root, tables, ("test", "testing")) or _named(root, tables, TEST)
    train = [file for file in _named(root, tables, TRAIN) or tables if file not in test]
    if not train:
        raise InputError(f"{root} holds test files but no train-*.parquet.")
    return [split for split in (train, test) if split], sorted({*tables} - {*train, *test})


def _split(files: list[Path], labels: np.ndarray) -> Split:
    return Split(labels, lambda: (image for file in files for image in _images(file)))


def _count_rows(file: Path) -> int:
    with _opened(file) as table:
        return int(table.metadata.num_rows)


def _values(file: Path, meaning: str) -> list[Any]:
    with _opened(file) as table:
        values: list[Any] = table.read([_column(file, table, meaning)])[0].to_pylist()
    if None in values:
        raise InputError(f"{file}, row {values.index(None)}: the {meaning} is missing.")
    return values


def _matched(
    files: list[Path], meaning: str, listed: list[str] | None = None
) -> tuple[list[str], dict[Path, list[Any]]]:
    """The names of a column's numbers, and each file's values in that one numbering."""
    values = {file: _values(file, meaning) for file in files}
    stored = {file: stored_names(file, meaning) for file in files}
    if listed:
        check_same_numbers(stored, "Remove classes.txt to match them by name.")
        return listed, values
    names, renumbered = match_by_name(stored)
    for file, numbers in renumbered.items():
        new = dict(enumerate(numbers))
        for value in (v for v in set(values[file]) if v not in new and not isinstance(v, str)):
            raise InputError(f"{file} holds the {meaning} {value}, and has no name for it.")
        values[file] = [new.get(value, value) for value in values[file]]
    return names, values


def _text(splits: list[list[Path]], meaning: str) -> list[list[str]]:
    """By split, a column that need not be there."""
    files = [file for split in splits for file in split if _has(file, meaning)]
    values = _matched(files, meaning)[1] if files else {}
    return [[str(value) for file in split for value in values.get(file, ())] for split in splits]


def _has(file: Path, meaning: str) -> bool:
    with _opened(file) as table:
        return find_column(file, table.schema_arrow.names, meaning) is not None


def _metadata(file: Path) -> dict[bytes, bytes]:
    with _opened(file) as table:
        return table.schema_arrow.metadata or {}


def _images(file: Path) -> Iterator[RawImage]:
    with _opened(file) as table:
        batches = table.iter_batches(256, columns=[_column(file, table, "image")])
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise InputError(f"{file}, row {row}: the image's bytes are not in the file.")
            yield f"{file}, row {row}", content


def stored_names(file: Path, meaning: str) -> list[str]:
    with _opened(file) as table:
        try:
            features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return [str(name) for name in features[_column(file, table, meaning)]["names"]]
        except (KeyError, TypeError, ValueError):
            return []


def _column(file: Path, table: pq.ParquetFile, meaning: str) -> str:
    headings: list[str] = table.schema_arrow.names
    if (place := find_column(file, headings, meaning)) is None:
        raise InputError(f"{file} has no column '{meaning}'. It has: {some(headings, 10)}.")
    return headings[place]


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file) as table:
            yield table
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from None
