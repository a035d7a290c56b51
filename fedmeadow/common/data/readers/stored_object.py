"""A Dataset or arrays from a Python program, written to the cache for every process to read."""

import io
import json
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fedmeadow.common.cache_folder import HANDED, cache_folder
from fedmeadow.common.data.readers.read_dataset import read_dataset
from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.data.source import RawImage, Split
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import make_private, replacing

_ROWS = 256  # in memory at a time


def store_object(made: object) -> Path:
    """The same examples get the same folder, so that their run can be resumed."""
    source, digest = read_dataset("data.source", made, USUAL)
    folder = cache_folder() / HANDED / digest[:24]
    splits = {"train": source.train, "test": source.test, "validation": source.validation}
    try:
        make_private(folder.parent)
        for name, split in splits.items():
            if split and len(split.labels) and not (file := folder / f"{name}.parquet").exists():
                with replacing(file) as scratch:
                    _write(scratch, split, source.classes)
    except OSError as error:
        raise InputError(f"Cannot write to the data cache {folder}: {error}.") from None
    return folder


def _write(file: Path, split: Split, classes: list[str]) -> None:
    named = {"info": {"features": {"label": {"names": classes}}}}
    text = {name: own for name, own in (("site", split.sites), ("group", split.groups)) if own}
    if any(len(own) != len(split.labels) for own in text.values()):
        raise InputError("data.source gives a site or a group for only some of its examples.")
    kinds = {"image": pa.binary(), "label": pa.int64()} | dict.fromkeys(text, pa.string())
    schema = pa.schema(kinds, {"huggingface": json.dumps(named)})
    images = split.images()
    with pq.ParquetWriter(file, schema) as writer:
        for start in range(0, len(split.labels), _ROWS):
            rows = slice(start, start + _ROWS)
            columns = {
                "image": [*map(_encoded, islice(images, _ROWS))],
                "label": split.labels[rows],
            }
            writer.write_table(
                pa.table(columns | {n: own[rows] for n, own in text.items()}, schema)
            )


def _encoded(raw: RawImage) -> bytes:
    origin, content = raw
    if isinstance(content, Path | bytes):
        return content.read_bytes() if isinstance(content, Path) else content
    if content.ndim == 3 and content.itemsize > 1:
        raise InputError(f"{origin} has 16-bit colour. Save such images as an .npz file.")
    Image.fromarray(content).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
