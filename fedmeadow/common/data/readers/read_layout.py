"""A folder of images: whether its folders or its tables give the labels, and any conflict."""

import re
from collections import Counter
from functools import partial
from pathlib import Path

from fedmeadow.common.data.files.formats import EXCEL, PARQUET, VAGUE, ending, has_rows_ending
from fedmeadow.common.data.images import dicom
from fedmeadow.common.data.images.segmentation_masks import find_masks
from fedmeadow.common.data.readers.entries import FileListing
from fedmeadow.common.data.readers.folder_tables import FolderTables, labels_from_lists, tables_in
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.readers.image_table import ImageTable
from fedmeadow.common.data.readers.read_folders import IF_CLASSES, read_folders
from fedmeadow.common.data.readers.read_manifest import add_columns, read_tables
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import heading_key
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.text import some

# Folders that follow such a column are no classes either.
_PLACE = re.compile(r"site|hospital|cent(er|re)|clinic|source|folder|dir|batch|part|patient|domain")


def read_layout(root: Path, files: list[Path], images: list[Path], reading: Reading) -> FileListing:
    """List the `images` among a folder's `files`, labelled by their folders or by its tables."""
    if reading.first_format:
        images = [image for image in images if not dicom.is_dicom(image)] or images
    masks = find_masks(images)
    images = [image for image in images if image not in masks]
    index = ImageIndex(root, images)
    candidates = tables_in(root, files)
    from_lists = partial(labels_from_lists, candidates, index, reading.data.code_page)
    look_up = None if reading.first_format else from_lists
    by_folders = None
    refusal = None
    if "label" not in reading.named and not reading.finding_columns:
        try:
            by_folders = read_folders(root, images, look_up)
        except InputError as error:
            refusal = error
    tables = FolderTables(candidates, index, reading)
    # Workbooks are slow to open and need an extra, so they count only where nothing else labels.
    if not tables.labelled and not (by_folders and len(set(_labels(by_folders).values())) > 1):
        more = tables_in(root, files, (*EXCEL, PARQUET))
        tables = FolderTables(candidates + more, index, reading) if more else tables
    if refusal and not tables.labelled:
        tables.raise_faults()
        if tables.listed:
            raise InputError(f"{root} has no class folders. {tables.listed[0].how_to_label()}")
        others = [file for file in files if has_rows_ending(file) and ending(file) not in VAGUE]
        if others:
            raise InputError(
                f"{refusal} If {some(file.name for file in others)} is the data, and the images "
                "only lie beside it, set data.source to that file."
            )
        raise refusal
    if by_folders and not _prefers_tables(tables, by_folders, reading):
        listing = by_folders
        _weigh_tables(listing, tables, reading)
    else:
        chosen = tables.choose()
        listing = FileListing(root)
        listing.notices.note(f"Read the manifest {some(str(table.file) for table in chosen)}.")
        unchosen = [table for table in tables.listed if table not in chosen]
        read_tables(listing, chosen, unchosen, reading)
    _note_left_out(root, set(files), masks, listing)
    return listing


def _labels(listing: FileListing) -> dict[Path, str]:
    return {entry.file: str(entry.label) for entry in listing.entries}


def _prefers_tables(tables: FolderTables, by_folders: FileListing, reading: Reading) -> bool:
    if reading.column("label") == NONE or not tables.labelled:
        return False
    labels = _labels(by_folders)
    is_one_class = len(set(labels.values())) == 1
    if is_one_class and any(_disagrees(table, labels) for table in tables.labelled):
        return True
    manifest = tables.manifest
    return bool(by_folders.class_doubts or (manifest and manifest.split in ("", "train")))


def _weigh_tables(listing: FileListing, tables: FolderTables, reading: Reading) -> None:
    """Add what the tables say to a listing by folders: named columns, and doubts on its classes."""
    labels = _labels(listing)
    if "split" in reading.named:
        for entry in listing.entries:
            del entry.cells["split"]
    add_columns(listing, tables.listed, reading)
    if reading.column("label") == NONE:
        listing.class_doubts.clear()
        return
    classes = some(sorted(set(labels.values())))
    doubts = [
        f"The folders {classes} would be the classes, but a table says otherwise. "
        + table.how_to_label()
        for table in tables.listed
        if _disagrees(table, labels)
    ]
    doubts += [f"{fault} It may hold the labels." for fault in tables.faults]
    listing.class_doubts[:0] = [f"{doubt} {IF_CLASSES}" for doubt in doubts]
    stems = Counter(file.with_suffix("") for file in labels)
    twins = (file for file in labels if stems[file.with_suffix("")] > 1)
    twin = next(filter(dicom.is_dicom, twins), None)
    if twin:
        listing.notices.doubt(f"{twin} lies beside an image of the same name. Keep one kind.")


def _disagrees(table: ImageTable, labels: dict[Path, str]) -> bool:
    """Return whether a column could be the labels, and none says what the folders say."""
    folders = {row: labels[file] for row, file in enumerate(table.files) if file in labels}

    def pairs_with(cells: list[str]) -> set[tuple[str, str]]:
        return {(class_key(folder), class_key(cells[row])) for row, folder in folders.items()}

    if table.flags:
        try:
            return not (table.is_one_hot and _same_classes(pairs_with(table.flagged())))
        except InputError:
            return True
    label = table.place("label")
    used = {table.path, *table.places("site", "split", "group").values()}
    places = [n for n in range(len(table.headings)) if n not in used] if label is None else [label]
    could_be = False
    for place in places:
        pairs = pairs_with(table.columns[place])
        if _same_classes(pairs) and not _PLACE.search(heading_key(table.headings[place])):
            return False
        values = {value for _, value in pairs}
        could_be |= place == label or 1 < len(values) <= len(folders) / 2
    return could_be and bool(folders)


def _same_classes(pairs: set[tuple[str, str]]) -> bool:
    folders = {folder for folder, _ in pairs}
    values = {value for _, value in pairs}
    swapped = values == folders and any(folder != value for folder, value in pairs)
    return len(folders) == len(values) == len(pairs) and not swapped


def _note_left_out(root: Path, files: set[Path], masks: set[Path], listing: FileListing) -> None:
    def names(chosen: set[Path], limit: int) -> str:
        return some((str(file.relative_to(root)) for file in sorted(chosen)), limit)

    used = {entry.file for entry in listing.entries}
    left_masks = masks - used
    if left_masks:
        listing.notices.note(
            f"Left out of {root}, as masks of other images: {len(left_masks):,} files, "
            f"{names(left_masks, 3)}."
        )
    others = files - masks - used - set(listing.tables)
    if others:
        listing.notices.note(
            f"Left out of {root}, as no labelled image of a split in use: {names(others, 5)}."
        )
