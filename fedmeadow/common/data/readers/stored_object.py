"""Arrays, a DataFrame or a Dataset from a Python program, written to the cache as Parquet.

Every process then reads them as it would any other file, so nothing here interprets a label.
"""

import hashlib
import io
import json
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fedmeadow.common.cache_folder import HANDED, cache_folder
from fedmeadow.common.data.listing import Block, Listing, RawImage
from fedmeadow.common.data.readers.read_dataset import is_frame, is_pair, read_dataset, splits_of
from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import heading_key
from fedmeadow.common.storage import make_private, replacing

_NAME = "data.source"
_ROWS = 256  # images in memory at a time

Writers = dict[str, Callable[[Path], object]]  # by split


def store_object(made: object) -> Path:
    """Return the path of the stored examples. The same ones get the same, so a run can resume."""
    parts = splits_of(_NAME, made)
    holds_rows = _holds_rows(parts["train"])
    digest, writers = _row_writers(parts) if holds_rows else _image_writers(made)
    folder = cache_folder() / HANDED / digest[:24]
    files = {split: folder / f"{split.replace('val', 'validation')}.parquet" for split in writers}
    try:
        make_private(folder.parent)
        for split, file in files.items():
            if not file.exists():
                with replacing(file) as scratch:
                    writers[split](scratch)
    except OSError as error:
        raise InputError(f"Cannot write to the data cache {folder}: {error}.") from None
    # A lone table may be a manifest, which is read only as a file.
    return files["train"] if holds_rows and len(files) == 1 else folder


def _holds_rows(part: Any) -> bool:
    """Say whether it is a DataFrame, or labels beside rows of values or beside texts."""
    if not is_pair(part):
        return is_frame(part)
    if is_frame(part[0]):
        return True
    first = next(iter(part[0]), None)
    if isinstance(first, str):
        extensions = {*Image.registered_extensions(), ".dcm"}
        return Path(first).suffix.lower() not in extensions and not _is_a_file(first)
    return not isinstance(first, bytes | Path | Image.Image | None) and np.ndim(first) < 2


def _is_a_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:  # a text may be too long for a name
        return False


def _row_writers(parts: dict[str, Any]) -> tuple[str, Writers]:
    digest = hashlib.sha256()
    writers: Writers = {}
    for split, part in parts.items():
        if not _holds_rows(part):
            raise InputError(f"{_NAME}: its split '{split}' is not of the training split's kind.")
        content = io.BytesIO()
        pq.write_table(_as_table(part), content)
        digest.update(split.encode() + content.getvalue())
        writers[split] = partial(Path.write_bytes, data=content.getvalue())
    return digest.hexdigest(), writers


def _as_table(part: Any) -> pa.Table:
    if not is_pair(part):
        return _frame_table(part)
    inputs, labels = part
    if len(inputs) != len(labels):
        raise InputError(f"{_NAME} has {len(inputs):,} examples but {len(labels):,} labels.")
    if is_frame(inputs):
        table = _frame_table(inputs)
    elif isinstance(next(iter(inputs)), str):
        table = pa.table({"text": _column(list(inputs))})
    else:
        rows = np.asarray(inputs if hasattr(inputs, "dtype") else np.array(inputs, object))
        columns = enumerate(rows.reshape(len(rows), -1).T)
        table = pa.table({f"x{place}": _column(cells) for place, cells in columns})
    if "label" in map(heading_key, table.column_names):
        raise InputError(f"{_NAME} has a column 'label' and labels beside it. Give only one.")
    return table.append_column("label", _label_column(labels))


def _frame_table(frame: Any) -> pa.Table:
    headings = list(map(str, frame.columns))
    if len(set(headings)) < len(headings):
        raise InputError(f"{_NAME} has two columns of one name. Rename one.")
    return pa.table([_column(frame[heading]) for heading in frame.columns], headings)


def _label_column(labels: Any) -> pa.Array:
    """A DataFrame's several columns are findings, which keep their names."""
    if isinstance(labels, list | tuple):
        return _column([np.asarray(label).tolist() for label in labels])
    values = np.asarray(labels)
    if values.size == len(values):
        return _column(values.reshape(-1))
    if values.ndim > 2 or not np.isin(values, (0, 1)).all():
        raise InputError(
            f"{_NAME} has labels of the shape {values.shape}. Give one label an example, or a row "
            "of 0 and 1 with one for each finding."
        )
    if not is_frame(labels):
        return pa.array(values.astype(int).tolist())
    names = list(map(str, labels.columns))
    return pa.array(["|".join(compress(names, marks)) or "No Finding" for marks in values])


def _column(cells: Any) -> pa.Array:
    """Return the cells with gaps as nulls. Those of mixed types become text, as in a CSV file."""
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, TypeError):
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _image_writers(made: object) -> tuple[str, Writers]:
    listing, digest = read_dataset(_NAME, made, USUAL)
    if not listing.labels:
        raise InputError(f"{_NAME} holds no training examples.")
    try:
        labels = pa.array(listing.labels)
    except (pa.ArrowException, OverflowError):
        raise InputError(f"The labels in {_NAME} must be all numbers, texts or lists.") from None
    writers: Writers = {}
    for block in listing.blocks:
        if block.rows:
            writers[listing.splits[block.rows.start]] = partial(
                _write_images, listing, labels, block
            )
    return digest, writers


def _write_images(listing: Listing, labels: pa.Array, block: Block, file: Path) -> None:
    rows = slice(block.rows.start, block.rows.stop)
    columns = {"label": labels[rows]}
    for meaning, cells in (("site", listing.sites[rows]), ("group", listing.groups[rows])):
        if None not in cells:
            columns[meaning] = pa.array(cells, pa.string())
        elif any(cells):
            raise InputError(f"{_NAME} gives a site or a group for only some of its examples.")
    names = {"info": {"features": {"label": {"names": list(listing.label_names)}}}}
    table = pa.table(columns, metadata={"huggingface": json.dumps(names)})
    write_images(file, block.images(), table, listing.paths()[rows])


def write_images(
    file: Path, images: Iterable[RawImage], columns: pa.Table, paths: Iterable[str] = ()
) -> None:
    """Write images as Parquet in Hugging Face's layout, each beside its row of the `columns`."""
    column = pa.field("image", pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    cells = ({"bytes": _encoded(image), "path": path} for image, path in zip_longest(images, paths))
    with pq.ParquetWriter(file, columns.schema.insert(0, column)) as writer:
        for start in range(0, len(columns), _ROWS):
            chunk = pa.array(islice(cells, _ROWS), column.type)
            writer.write_table(columns.slice(start, _ROWS).add_column(0, column, chunk))


def _encoded(raw: RawImage) -> bytes:
    origin, content = raw
    if isinstance(content, Path | bytes):
        return content.read_bytes() if isinstance(content, Path) else content
    if content.ndim == 3 and content.itemsize > 1:
        raise InputError(f"{origin} has 16-bit colour. Save such images as an .npz file.")
    file = io.BytesIO()
    Image.fromarray(content).save(file, "PNG", compress_level=1)
    return file.getvalue()
