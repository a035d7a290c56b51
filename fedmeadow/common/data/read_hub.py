"""Hugging Face data sets, as `hf:OWNER/NAME` or `hf:OWNER/NAME:SUBSET`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedmeadow.common.config.sources import HUB
from fedmeadow.common.data.columns import TEST, TRAIN, VALIDATION, find_column, names_split
from fedmeadow.common.data.numbering import check_same_numbers
from fedmeadow.common.data.source import RawImage, Source, Split, name_labels
from fedmeadow.common.data.validation import labels_among
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.text import some


def read_hub(name: str, files: list[Path]) -> Source:
    """`files` are those of a data set on this machine."""
    datasets = import_extra("datasets", "flwr-datasets", name)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a call that the user did not ask for
    try:
        loaded = datasets.load_dataset(*re.split(":", name.removeprefix(HUB), maxsplit=1))
    except Exception as error:
        raise InputError(f"Could not load '{name}': {explain(error)}") from None
    train, test = (next((n for n in names if n in loaded), None) for names in (TRAIN, TEST))
    if train is None:
        raise InputError(f"{name} has no split 'train'. It has: {some(loaded)}.")
    headings = loaded[train].column_names
    found = {m: find_column(name, headings, m) for m in ("image", "label", "site", "group")}
    columns = {meaning: headings[place] for meaning, place in found.items() if place is not None}
    if missing := sorted({"image", "label"} - columns.keys()):
        raise InputError(f"{name} has no column '{missing[0]}'. It has: {some(headings, 10)}.")
    _check_stored_names(files)
    tables = {split: loaded[split] for split in (train, test) if split}
    names = getattr(loaded[train].features[columns["label"]], "names", None)
    values = [list(table[columns["label"]]) for table in tables.values()]
    classes, labels, notes = name_labels(name, values, names)

    def make(split: str, numbers: Any) -> Split:
        table = loaded[split].cast_column(columns["image"], datasets.Image(decode=False))
        sites, groups = (
            list(map(str, table[columns[m]])) if m in columns else [] for m in ("site", "group")
        )
        cells = table.select_columns(columns["image"])
        return Split(numbers, lambda: _images(f"{name}, {split}", cells), sites, groups)

    first, *second = map(make, tables, labels)
    third = next((n for n in VALIDATION if n in loaded and n != test), None)
    held = make(third, labels_among(classes, loaded[third][columns["label"]])) if third else None
    return Source(classes, first, second[0] if second else None, tuple(notes), validation=held)


def _check_stored_names(files: list[Path]) -> None:
    """The library takes the first Parquet file's names for all the files of a subset."""
    from fedmeadow.common.data.read_parquet import stored_names  # Arrow is slow to import

    subsets: dict[tuple[str, ...], dict[Path, list[str]]] = {}
    for file in (file for file in files if file.suffix == ".parquet"):
        folders = tuple(part for part in file.parent.parts if not names_split(part))
        subsets.setdefault(folders, {})[file] = stored_names(file, "label")
    for stored in subsets.values():
        check_same_numbers(stored, f"Name the folder without '{HUB}' to match them by name.")


def _images(origin: str, table: Any) -> Iterator[RawImage]:
    for number, row in enumerate(table):
        [cell] = row.values()
        if not cell:
            raise InputError(f"{origin}, row {number}: the image is missing.")
        yield f"{origin}, row {number}", cell["bytes"] or Path(cell["path"])
