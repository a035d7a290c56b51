"""Parquet in Hugging Face's layout: an image column of {bytes, path} and a label column."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedmeadow.common.data.source import (
    RawImage,
    Source,
    Split,
    index_classes,
    listed_classes,
    name_numbered_classes,
)
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import some

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label")


def read_parquet(root: Path, files: list[Path], labelled: bool = True) -> Source:
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    splits, unused = _group(root, tables)
    if not labelled:
        return Source([""], _split(splits[0], np.zeros(sum(map(_count_rows, splits[0])), int)))
    values = [[label for file in split for label in _labels(file)] for split in splits]
    kinds = {type(label) for split in values for label in split}
    if kinds == {str}:
        classes, index = index_classes(label for split in values for label in split)
        labels = [np.array([index[label] for label in split]) for split in values]
    elif kinds <= {int, bool}:
        labels = [np.array(split, dtype=np.int64) for split in values]
        names = listed_classes(root if root.is_dir() else root.parent) or _stored_names(
            splits[0][0]
        )
        classes = name_numbered_classes(root, labels, names)
    else:
        raise InputError(f"The labels in {root} must be all whole numbers or all text.")
    train, *test = (_split(*pair) for pair in zip(splits, labels, strict=True))
    notes = (f"Left out, as neither train nor test: {some(map(str, unused))}.",) if unused else ()
    return Source(classes, train, test[0] if test else None, notes)


def _group(root: Path, tables: list[Path]) -> tuple[list[list[Path]], list[Path]]:
    """The training files, then the test files if there are any; and the rest."""

    def named(word: str) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z])({word})(?![a-z])")
        return [file for file in tables if pattern.search(str(file.relative_to(root)).lower())]

    test = named("test") or named("val|valid|validation")
    train = [file for file in named("train") or tables if file not in test]
    if not train:
        raise InputError(f"{root} holds test files but no train-*.parquet.")
    return [split for split in (train, test) if split], sorted({*tables} - {*train, *test})


def _split(files: list[Path], labels: np.ndarray) -> Split:
    return Split(labels, lambda: (image for file in files for image in _images(file)))


def _count_rows(file: Path) -> int:
    with _opened(file) as table:
        return int(table.metadata.num_rows)


def _labels(file: Path) -> list[Any]:
    with _opened(file) as table:
        labels: list[Any] = table.read([_column(file, table, _LABEL_COLUMNS)])[0].to_pylist()
    if None in labels:
        raise InputError(f"{file}, row {labels.index(None)}: the label is missing.")
    return labels


def _images(file: Path) -> Iterator[RawImage]:
    with _opened(file) as table:
        batches = table.iter_batches(256, columns=[_column(file, table, _IMAGE_COLUMNS)])
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise InputError(f"{file}, row {row}: the image's bytes are not in the file.")
            yield f"{file}, row {row}", content


def _stored_names(file: Path) -> list[str] | None:
    with _opened(file) as table:
        try:
            features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return [str(name) for name in features[_column(file, table, _LABEL_COLUMNS)]["names"]]
        except (KeyError, TypeError, ValueError):
            return None


def _column(file: Path, table: pq.ParquetFile, choices: tuple[str, ...]) -> str:
    columns: dict[str, str] = {name.strip().lower(): name for name in table.schema_arrow.names}
    for choice in choices:
        if choice in columns:
            return columns[choice]
    raise InputError(f"{file} has no column '{choices[0]}'. It has: {some(columns.values(), 10)}.")


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file) as table:
            yield table
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from None
