"""A file of SPSS, Stata or SAS as a frame."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.data.files.frame import MOST_CELLS, MOST_ROWS, Frame, check_size
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

# pyreadstat's function and the program, by the file's ending.
_READERS = {
    ".sav": ("read_sav", "SPSS"),
    ".zsav": ("read_sav", "SPSS"),
    ".dta": ("read_dta", "Stata"),
    ".sas7bdat": ("read_sas7bdat", "SAS"),
    ".xpt": ("read_xport", "SAS"),
}


def read_statistics(file: Path, wanted: Wanted) -> Frame:
    """Return the variables, with value labels for their codes, and user-missing codes empty."""
    _, described = _read(file, metadataonly=True)
    width = len(described.column_names)
    check_size(file, described.number_rows or 0, width)
    # Some files do not say how many rows they have.
    variables, _ = _read(file, row_limit=min(MOST_ROWS, MOST_CELLS // max(width, 1)) + 1)
    count = max(map(len, variables.values()), default=0)
    check_size(file, count, width)

    columns = []
    partly_labelled = []
    for name, values in variables.items():
        cells = pa.array(values, from_pandas=True)
        labels = described.variable_value_labels.get(name, {})
        codes = set(pc.unique(cells).to_pylist()) - {None, ""}
        if codes and codes <= labels.keys():
            cells = pa.array([labels.get(value) for value in values], pa.string())
        elif codes & labels.keys():  # such as the ends of a scale, or an age of "90 or more"
            partly_labelled.append(f"{name} ({_labels_in_words(labels, codes)})")
        columns.append(_as_text(cells))
    notices = Notices()
    if partly_labelled:
        notices.note(
            f"In {file}, these columns keep their codes, since only some have a label: "
            f"{some(partly_labelled, separator='; ')}. If one means that the value is not known, "
            "list it in data.missing."
        )
    return Frame(file, list(variables), columns, np.arange(1, count + 1), notices)


def _read(file: Path, **options: object) -> tuple[dict[str, list[object]], Any]:
    function, program = _READERS[file.suffix.lower()]
    pyreadstat = import_extra("pyreadstat", "readstat", f"A file of {program}")
    try:
        variables, described = getattr(pyreadstat, function)(file, output_format="dict", **options)
    except Exception as error:
        raise InputError(
            f"{file} cannot be read as a file of {program}. {explain(error)}"
        ) from None
    return variables, described


def _as_text(cells: pa.Array) -> pa.StringArray:
    """Return the cells as text. These programs store whole numbers, long ids too, as floats."""
    if not pa.types.is_floating(cells.type):
        return cells.cast(pa.string())
    is_whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 2.0**53))
    whole = pc.if_else(is_whole, cells, None).cast(pa.int64())
    return pc.coalesce(whole.cast(pa.string()), cells.cast(pa.string()))


def _labels_in_words(labels: Mapping[object, str], codes: set[object]) -> str:
    held = [code for code in labels if code in codes]
    return some((f"{str(code).removesuffix('.0')} is '{labels[code]}'" for code in held), 2)
