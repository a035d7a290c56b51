"""Whether a file of rows lists images, and whether a folder of images has one folder a site."""

import re
from dataclasses import replace
from pathlib import Path

from fedmeadow.common.data.files.csv_frame import RowError
from fedmeadow.common.data.files.formats import PARQUET
from fedmeadow.common.data.files.frame import Frame
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.files.read_frame import read_cells
from fedmeadow.common.data.folders import check_names, list_files
from fedmeadow.common.data.images.decoding import SUFFIXES, is_image
from fedmeadow.common.data.readers.folder_tables import FolderTables, tables_in
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.source import label_headings
from fedmeadow.common.modalities.rows.which_files import holds_images, row_files
from fedmeadow.common.names.column_roles import USUAL_HEADINGS, heading_key, names_split
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_SAMPLE = 200  # rows
_IMAGE_NAME = f"[^/]({'|'.join(map(re.escape, sorted(SUFFIXES)))})$"
_OF_A_MANIFEST = {heading for usual in USUAL_HEADINGS.values() for heading in usual}


def lists_images(file: Path, reading: Reading) -> bool:
    """Say whether a file of rows holds images, or is a manifest that names them."""
    if file.suffix.lower() == PARQUET and ParquetFile(file).holds_images:
        return True
    wanted = label_headings(reading)
    # First with the headings as they stand: a manifest may repeat one that it does not use.
    try:
        frame = read_cells(file, wanted)
    except RowError:  # perhaps a title was taken for the headings of a manifest
        frame = read_cells(file, replace(wanted, beside=USUAL_HEADINGS["path"]))
    return reading.column("path") != NONE and _names_images(frame, reading)


def site_folders(root: Path, reading: Reading, notices: Notices) -> list[Path]:
    """Return the folders in `root` as sites, or `root` itself if its own files name the sites."""
    files = [file.relative_to(root) for file in list_files(root)]
    folders = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    loose = [file for file in files if len(file.parts) == 1]
    if not folders or any(file.suffix.lower() == ".parquet" for file in loose):
        return [root]
    if not holds_images(root) and not row_files(root):  # its reader says what it lacks
        return [root]
    shared = [root / file for file in files if len(file.parts) == 1 or names_split(file.parts[0])]
    if _has_shared_table(root, shared, reading):
        return [root]
    check_names(root, folders)
    splits = list(filter(names_split, folders))
    if splits:
        raise InputError(
            f"{root / splits[0]} is a split, not a site. Use SITE/train/CLASS/image "
            "and SITE/test/CLASS/image, or SITE/CLASS/image."
        )
    if loose:
        notices.note(f"Left out of {root}, as in no site's folder: {some(map(str, loose))}.")
    return [root / folder for folder in folders]


def _has_shared_table(root: Path, files: list[Path], reading: Reading) -> bool:
    """Say whether a table among the `files` gives the labels or the sites of all the folders."""
    tables = FolderTables(tables_in(root, files), ImageIndex(root), reading)
    is_named = bool(reading.named.keys() & {"label", "site"} or reading.finding_columns)
    if tables.manifest or (tables.labelled and is_named):
        return True
    candidates = tables.listed if is_named else tables.labelled
    return any(table.place("site") is not None for table in candidates)


def _names_images(frame: Frame, reading: Reading) -> bool:
    index = ImageIndex(frame.file.parent)
    folder = frame.file.parent
    has_path = reading.find(frame.file, frame.headings, "path") is not None
    if has_path and set(map(heading_key, frame.headings)) - {""} <= _OF_A_MANIFEST:
        return True
    for cells in Cells.samples(frame.headings, frame.columns, _SAMPLE, reading.data):
        heading = cells.heading
        names = cells.values.to_pylist()
        if 2 * cells.matches(_IMAGE_NAME).sum() > len(names):
            return True
        # Looking for an image walks the whole folder, so only what could name one is tried.
        words = cells.matches(r"^\S{1,255}$") & ~cells.numerals.are_numbers
        varied = 3 * len(names) > len(cells.codes) and 2 * words.sum() > len(names)
        if varied or cells.is_identifier() or heading_key(heading) in USUAL_HEADINGS["path"]:
            found = (_is_image(index, folder, name) for name in names)
            if names and 2 * sum(found) >= len(names):
                return True
    return False


def _is_image(index: ImageIndex, folder: Path, name: str) -> bool:
    try:
        return any(map(is_image, index.candidates(folder, name)))
    except (InputError, OSError):  # a table may lie beside folders that cannot be read
        return False
