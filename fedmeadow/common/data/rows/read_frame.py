"""Any file of rows as a frame. A process reads each once."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedmeadow.common.data.files.csv_frame import read_csv
from fedmeadow.common.data.files.excel_frame import read_excel
from fedmeadow.common.data.files.frame import Frame, check_size, tidied
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.labels.groups import RANKED
from fedmeadow.common.data.rows.files import EXCEL, PARQUET
from fedmeadow.common.errors import InputError


def read_frame(file: Path, wanted: Wanted) -> Frame:
    try:
        status = file.stat()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    return _read(file, wanted, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4)
def _read(file: Path, wanted: Wanted, _stamp: tuple[int, ...]) -> Frame:
    suffix = file.suffix.lower()
    if suffix == PARQUET:
        return _read_parquet(file)
    return tidied((read_excel if suffix in EXCEL else read_csv)(file, wanted))


def _read_parquet(file: Path) -> Frame:
    described = ParquetFile(file)
    headings = described.schema.names
    check_size(file, described.rows, len(headings))
    try:
        table = pq.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from None
    return arrow_frame(file, table, {heading: described.names_in(heading) for heading in headings})


def arrow_frame(file: Path, table: pa.Table, names: Mapping[str, list[str]]) -> Frame:
    """`names` are those of a column's numbers, by heading, as Hugging Face stores them."""
    columns = []
    for heading, column in zip(table.column_names, table.columns, strict=True):
        cells = _as_text(file, heading, column)
        own = names.get(heading)
        if own:
            numbers = pa.array(map(str, range(len(own))))
            cells = pc.coalesce(pa.array(own).take(pc.index_in(cells, numbers)), cells)
        columns.append(cells)
    lines = np.arange(1, len(table) + 1)
    ranked = RANKED in (table.schema.metadata or {})
    return tidied(Frame(file, table.column_names, columns, lines, ranked_groups=ranked))


def _as_text(file: Path, heading: str, column: pa.ChunkedArray) -> pa.StringArray:
    """A number's shortest digits, which read back as the same number."""
    try:
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        return column.cast(pa.string()).combine_chunks()
    except pa.ArrowException:
        raise InputError(
            f"{file}: the column '{heading}' holds {column.type}, which is no number or text. "
            "Save the table without it."
        ) from None
