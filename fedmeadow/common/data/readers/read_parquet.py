"""Parquet in Hugging Face's layout: an image column of {bytes, path} and a label column."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedmeadow.common.data.files.parquet_file import RANKED, ParquetFile
from fedmeadow.common.data.folders import listed_classes
from fedmeadow.common.data.listing import Listing, SpareColumn, tested_split, withholds_labels
from fedmeadow.common.data.reading import USUAL, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.cells import split_in_cell
from fedmeadow.common.names.class_names import check_same_numbers, match_by_name
from fedmeadow.common.names.column_roles import TEST, TRAIN, VALIDATION
from fedmeadow.common.text import some

Files = list[ParquetFile]
Cells = dict[ParquetFile, list[Any]]  # one column of several files


def read_parquet(
    root: Path, paths: list[Path], labelled: bool = True, reading: Reading = USUAL
) -> Listing:
    """List the Parquet files among `paths`, in the splits that their names or a column give."""
    listing = Listing(root)
    files = [ParquetFile(path, reading) for path in paths if path.suffix.lower() == ".parquet"]
    if not labelled:
        for file in _by_split(root, files)["train"]:
            listing.add(str(file.path), [0] * file.rows, images=file.images)
        return listing
    # A hidden test set must not have a say in the names of the labels' numbers.
    for file in filter(_has_no_labels, _named(root, files, TEST)):
        listing.note_unlabelled(str(file.path))
        files.remove(file)
    splits = {"train": files} if reading.column("split") else _by_split(root, files)
    unused = [file for file in files if not any(file in chosen for chosen in splits.values())]
    if unused:
        names = some(str(file.path) for file in unused)
        listing.notices.note(f"Left out, as neither train nor test: {names}.")
    validation = splits.pop("val", []) if tested_split(splits) == "test" else []
    listed = listed_classes(root if root.is_dir() else root.parent, reading.data, listing.notices)
    has_split_column = _add_files(listing, splits, listed)
    listing.validation_decides = has_split_column
    main = [file for chosen in splits.values() for file in chosen]
    if validation and not has_split_column:
        try:
            _add_validation(listing, validation, listed)
            main += validation
        except InputError as error:
            listing.notices.note(f"The validation split is left out. {error}")
    listing.spare_columns = partial(_spare_columns, root, main)
    listing.paths = lambda: [path for file in main for path in _image_paths(file)]
    return listing


def _has_no_labels(file: ParquetFile) -> bool:
    if file.reading.finding_columns:
        return not file.reading.find_findings(file.path, file.schema.names)
    return not file.has("label") or withholds_labels(file.column(file.heading("label")))


def _named(root: Path, files: Files, words: Sequence[str]) -> Files:
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])")
    return [file for file in files if pattern.search(str(file.path.relative_to(root)).lower())]


def _by_split(root: Path, files: Files) -> dict[str, Files]:
    """Return the files of each split that has any. If none is named for training, the rest is."""
    splits = {"test": _named(root, files, ("test", "testing"))}
    splits["val"] = [file for file in _named(root, files, VALIDATION) if file not in splits["test"]]
    tested = splits[tested_split([split for split in splits if splits[split]])]
    train = [file for file in _named(root, files, TRAIN) or files if file not in tested]
    if not train:
        raise InputError(f"{root} holds test files but no train-*.parquet.")
    splits["val"] = [file for file in splits["val"] if file not in train]
    return {"train": train} | {split: chosen for split, chosen in splits.items() if chosen}


def _add_files(listing: Listing, splits: dict[str, Files], listed: list[str]) -> bool:
    """List the training and test files, and return whether a column has given the splits."""
    files = [file for chosen in splits.values() for file in chosen]
    reading = files[0].reading
    for file in files:
        reading.check_has_named(file.path, file.schema.names)
    if reading.finding_columns:
        listing.label_names = reading.finding_columns
        labels = {file: file.marks(listing.notices) for file in files}
    else:
        listing.label_heading = files[0].heading("label")
        listing.label_names, labels = _matched(files, "label", listed)
    listing.ranked_groups = all(RANKED in (file.schema.metadata or {}) for file in files)
    sites, groups, column = (_texts(files, meaning) for meaning in ("site", "group", "split"))
    by_column = len({cell for cells in column.values() for cell in cells}) > len(splits)
    if by_column and (len(splits) > 1 or len(column) < len(files)):
        raise InputError(
            f"{listing.name} has its splits in a column, and also in the names of its files. To "
            "go by the column, name it with data.split-column."
        )
    for split, chosen in splits.items():
        for file in chosen:
            title = str(file.path)
            listing.add(
                title,
                labels[file],
                _splits_in(title, column[file]) if by_column else split,
                file.images,
                sites.get(file, ()),
                groups.get(file, ()),
            )
    return by_column


def _splits_in(title: str, cells: list[str]) -> list[str]:
    splits = {cell: split_in_cell(title, cell) for cell in sorted(set(cells))}
    return [splits[cell] for cell in cells]


def _add_validation(listing: Listing, files: Files, listed: list[str]) -> None:
    """List all of the files or none. Their numbers go by their own names, and add no class."""
    labels: Cells = {}
    for file in files:
        file.reading.check_has_named(file.path, file.schema.names)
        if file.reading.finding_columns:
            labels[file] = file.marks(listing.notices)
            continue
        cells = file.values("label")
        names = [] if listed else file.stored_names("label")
        if names and names != listing.label_names:
            if any(isinstance(cell, list) for cell in cells):
                raise InputError(f"{file.path} numbers its findings unlike the other files.")
            by_number = dict(enumerate(names))
            cells = [by_number.get(cell, cell) for cell in cells]
        labels[file] = cells
    sites, groups = (_texts(files, meaning) for meaning in ("site", "group"))
    for file, cells in labels.items():
        title = str(file.path)
        listing.add(title, cells, "val", file.images, sites.get(file, ()), groups.get(file, ()))


def _spare_columns(root: Path, files: Files) -> Iterator[SpareColumn]:
    for heading in files[0].free_headings():
        cells: list[str] = []
        for file in files:
            values = file.column(heading) if heading in file.schema.names else [None] * file.rows
            cells += ("" if value is None else str(value) for value in values)
        yield SpareColumn(root, heading, cells)


def _image_paths(file: ParquetFile) -> list[str]:
    """Return the path that each row's image once had, or nothing for one that has none."""
    heading = file.heading("image")
    kind = file.schema.field(heading).type
    if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
        return [""] * file.rows
    return [str((cell or {}).get("path") or "") for cell in file.column(f"{heading}.path")]


def _matched(files: Files, meaning: str, listed: list[str]) -> tuple[list[str], Cells]:
    """Return the names of a column's numbers, and each file's cells in that one numbering."""
    cells = {file: file.values(meaning) for file in files}
    stored = {file.path: file.stored_names(meaning) for file in files}
    if listed:
        check_same_numbers(stored, "Remove classes.txt to match them by name.")
        return listed, cells
    names, renumbered = match_by_name(stored)
    for file in files:
        if file.path in renumbered:
            cells[file] = _renumbered(file, meaning, cells[file], renumbered[file.path])
    return names, cells


def _renumbered(file: ParquetFile, meaning: str, cells: list[Any], places: list[int]) -> list[Any]:
    if any(isinstance(cell, list) for cell in cells):
        if places != list(range(len(places))):
            raise InputError(f"{file.path} numbers its findings unlike the other files.")
        return cells
    new = dict(enumerate(places))
    for cell in set(cells):
        if cell not in new and not isinstance(cell, str):
            raise InputError(f"{file.path} holds the {meaning} {cell}, and has no name for it.")
    return [new.get(cell, cell) for cell in cells]


def _texts(files: Files, meaning: str) -> dict[ParquetFile, list[str]]:
    """Return a column as text, for each file that has it."""
    having = [file for file in files if file.has(meaning)]
    cells = _matched(having, meaning, [])[1] if having else {}
    return {file: list(map(str, values)) for file, values in cells.items()}
