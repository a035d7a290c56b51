"""The typed columns of Parquet and of Hugging Face's data sets as a frame."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedmeadow.common.data.files.frame import Frame, check_cells, check_size
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.parquet_file import RANKED, ParquetFile
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

LARGEST_UNPACKED = 2 << 30
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read_parquet(file: Path, wanted: Wanted) -> Frame:
    """Return a Parquet file's columns, once its metadata has shown it to be within the limits."""
    described = ParquetFile(file)
    headings = described.schema.names
    check_size(file, described.rows, len(headings))
    with described.opened() as reader:
        _check_unpacked_size(file, reader.metadata)
        table = reader.read()
    names = {heading: described.names_in(heading) for heading in headings}
    return from_arrow(file, table, names, wanted.as_0_3)


def from_arrow(
    file: Path, table: pa.Table, names: Mapping[str, list[str]], as_0_3: bool = False
) -> Frame:
    """Return the table's cells as text. `names` name the numbers of some columns."""
    check_size(file, len(table), table.num_columns)
    headings = []
    columns = []
    left_out = []
    for heading, column in zip(table.column_names, table.columns, strict=True):
        try:
            cells = _as_text(column.combine_chunks(), as_0_3)
        except pa.ArrowException:
            left_out.append(f"'{heading}'")
            continue
        if names.get(heading):
            numbers = pa.array(map(str, range(len(names[heading]))))
            cells = pc.coalesce(pa.array(names[heading]).take(pc.index_in(cells, numbers)), cells)
        headings.append(heading)
        columns.append(cells)
    notices = Notices()
    if left_out:
        notices.note(f"Left out of {file}, as neither numbers nor text: {some(left_out)}.")
    lines = np.arange(1, len(table) + 1)
    ranked = RANKED in (table.schema.metadata or {})
    return Frame(file, headings, columns, lines, notices, ranked_groups=ranked)


def _as_text(column: pa.Array, as_0_3: bool) -> pa.StringArray:
    """Return the cells as text. A number gets the shortest digits that read back the same."""
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = column.storage
    if pa.types.is_fixed_size_binary(column.type):
        return pa.array([cell and cell.hex() for cell in column.to_pylist()], pa.string())
    if pa.types.is_duration(column.type) and not as_0_3:  # each writer has its own unit
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, _PER_SECOND[column.type.unit])
    if isinstance(column.type, _LISTS):
        lists = column.cast(pa.list_(pa.string()))
        return pc.binary_join(lists, "|") if as_0_3 else _joined(lists, column.type.value_type)
    return column.cast(pa.string())


def _joined(lists: pa.ListArray, held: pa.DataType) -> pa.StringArray:
    """Join lists by bars. A null among names adds none, and one among marks hides them all."""
    cells = pc.binary_join(lists, "|")
    if cells.null_count == lists.null_count:
        return cells
    are_names = pa.types.is_string(held) or pa.types.is_large_string(held)
    mended = ["|".join(filter(None, names or ())) for names in lists.to_pylist()]
    return pc.coalesce(cells, pa.array(mended) if are_names else "NA")


def _check_unpacked_size(file: Path, metadata: pq.FileMetaData) -> None:
    """Refuse a file that would fill the memory. A text that recurs is stored only once."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
    check_cells(file, sum(chunk.num_values for chunk in chunks), 1)
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    recurring = [c for c in chunks if c.physical_type == "BYTE_ARRAY" and c.has_dictionary_page]
    paths = sorted({chunk.path_in_schema for chunk in recurring})
    if paths and size <= LARGEST_UNPACKED:
        with pq.ParquetFile(file, read_dictionary=paths) as reader:
            parts = [part for column in reader.read(paths).columns for part in column.chunks]
        size = max(size, sum(map(_bytes_of_texts, parts)))
    if size > LARGEST_UNPACKED:
        raise InputError(f"{file} unpacks to more than the limit of {LARGEST_UNPACKED >> 30} GiB.")


def _bytes_of_texts(column: pa.Array) -> int:
    if isinstance(column.type, _LISTS):
        return _bytes_of_texts(column.flatten())
    if pa.types.is_struct(column.type):
        return sum(map(_bytes_of_texts, column.flatten()))
    if not pa.types.is_dictionary(column.type):
        return int(column.nbytes)
    return int(pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0)
