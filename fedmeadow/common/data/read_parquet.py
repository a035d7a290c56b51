"""Parquet in Hugging Face's layout: an image column of {bytes, path} and a label column."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedmeadow.common.data.columns import TEST, TRAIN, find_column
from fedmeadow.common.data.source import (
    RawImage,
    Source,
    Split,
    listed_classes,
    name_labels,
)
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import some


def read_parquet(root: Path, files: list[Path], labelled: bool = True) -> Source:
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    splits, unused = _group(root, tables)
    if not labelled:
        return Source([""], _split(splits[0], np.zeros(sum(map(_count_rows, splits[0])), int)))
    if len({name for split in splits for name in _text(split, "split")}) > len(splits):
        raise InputError(
            f"{root} has its splits in a column. Save them as train.parquet and test.parquet."
        )
    values = [[label for file in split for label in _values(file, "label")] for split in splits]
    listed, notes = listed_classes(root if root.is_dir() else root.parent)
    names = listed or _stored_names(splits[0][0])
    classes, labels = name_labels(root, values, names)
    train, *test = (
        replace(_split(own, numbers), sites=_text(own, "site"), groups=_text(own, "group"))
        for own, numbers in zip(splits, labels, strict=True)
    )
    if unused:
        notes.append(f"Left out, as neither train nor test: {some(map(str, unused))}.")
    return Source(classes, train, test[0] if test else None, tuple(notes))


def _group(root: Path, tables: list[Path]) -> tuple[list[list[Path]], list[Path]]:
    """The training files, then the test files if there are any; and the rest."""

    def named(word: str) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z])({word})(?![a-z])")
        return [file for file in tables if pattern.search(str(file.relative_to(root)).lower())]

    test = named("test|testing") or named("|".join(TEST))
    train = [file for file in named("|".join(TRAIN)) or tables if file not in test]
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


def _text(files: list[Path], meaning: str) -> list[str]:
    """A column that need not be there."""
    with _opened(files[0]) as table:
        if find_column(files[0], table.schema_arrow.names, meaning) is None:
            return []
    return [str(value) for file in files for value in _values(file, meaning)]


def _images(file: Path) -> Iterator[RawImage]:
    with _opened(file) as table:
        batches = table.iter_batches(256, columns=[_column(file, table, "image")])
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise InputError(f"{file}, row {row}: the image's bytes are not in the file.")
            yield f"{file}, row {row}", content


def _stored_names(file: Path) -> list[str] | None:
    with _opened(file) as table:
        try:
            features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return [str(name) for name in features[_column(file, table, "label")]["names"]]
        except (KeyError, TypeError, ValueError):
            return None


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
