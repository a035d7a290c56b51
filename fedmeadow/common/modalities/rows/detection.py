"""Whether a file of rows is a manifest of images, a table or texts."""

from dataclasses import replace
from pathlib import Path

from fedmeadow.common.config.data_table import Kind
from fedmeadow.common.data.files.csv_frame import RowError
from fedmeadow.common.data.files.frame import Frame, Joined, distinct
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.files.read_frame import PARQUET, read_cells, read_frame
from fedmeadow.common.data.images.decoding import SUFFIXES, is_image
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.data.rows.cells import Cells
from fedmeadow.common.data.rows.column_types import is_identifier
from fedmeadow.common.data.rows.files import split_of
from fedmeadow.common.data.rows.roles import TEXT_HEADINGS, label_headings, prose_columns, roles_in
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import USUAL_HEADINGS, heading_key

_SAMPLE = 200  # rows
_OF_A_MANIFEST = {heading for usual in USUAL_HEADINGS.values() for heading in usual}


def kind_of_files(root: Path, files: list[Path], reading: Reading) -> Kind:
    """By one of them, for training if their names say so."""
    file = min(files, key=lambda one: split_of(root, one) != "train")
    if file.suffix.lower() == PARQUET and ParquetFile(file).holds_images:
        return "images"
    wanted = label_headings(reading)
    # First with the headings as they stand: a manifest may repeat one that it does not use.
    try:
        frame = read_cells(file, wanted)
    except RowError:  # perhaps a title was taken for the headings of a manifest
        frame = read_cells(file, replace(wanted, beside=USUAL_HEADINGS["path"]))
    if reading.column("path") != NONE and _names_images(frame, reading):
        return "images"
    return "text" if _is_text(Joined(str(file), [read_frame(file, wanted)]), reading) else "table"


def _names_images(frame: Frame, reading: Reading) -> bool:
    index = ImageIndex(frame.file.parent)
    folder = frame.file.parent
    has_path = reading.find(frame.file, frame.headings, "path") is not None
    if has_path and set(map(heading_key, frame.headings)) - {""} <= _OF_A_MANIFEST:
        return True
    for heading, column in zip(frame.headings, frame.columns, strict=True):
        cells = Cells(heading, *distinct(column[:_SAMPLE]), reading.data)
        names = cells.values.to_pylist()
        if 2 * sum(Path(name).suffix.lower() in SUFFIXES for name in names) > len(names):
            return True
        # Looking for an image walks the whole folder, so only what could name one is tried.
        words = cells.matches(r"^\S{1,255}$") & ~cells.numerals.are_numbers
        varied = 3 * len(names) > len(cells.codes) and 2 * words.sum() > len(names)
        if varied or is_identifier(cells) or heading_key(heading) in USUAL_HEADINGS["path"]:
            found = (_is_image(index, folder, name) for name in names)
            if names and 2 * sum(found) >= len(names):
                return True
    return False


def _is_image(index: ImageIndex, folder: Path, name: str) -> bool:
    try:
        return any(map(is_image, index.candidates(folder, name)))
    except (InputError, OSError):  # a table may lie beside folders that cannot be read
        return False


def _is_text(table: Joined, reading: Reading) -> bool:
    """A table may have a column of remarks among its others."""
    named = reading.data.text_column
    if named:
        return named != NONE
    features = roles_in(table, reading).features
    keys = list(map(heading_key, features))
    if "text" in keys or (len(keys) == 1 and keys[0] in TEXT_HEADINGS):
        return True
    prose = prose_columns(table, features, reading)
    rest = (Cells(h, *distinct(table.column(h)), reading.data) for h in features if h not in prose)
    return bool(prose) and sum(not is_identifier(cells) for cells in rest) <= 1
