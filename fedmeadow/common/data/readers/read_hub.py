"""Hugging Face data sets, as `hf:OWNER/NAME` or `hf:OWNER/NAME:SUBSET`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedmeadow.common.config.data_table import HUB
from fedmeadow.common.data.labels.groups import judge_column
from fedmeadow.common.data.labels.several import read_targets
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.source import RawImage, Source, Split
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.names.column_roles import TEST, TRAIN, VALIDATION, names_split
from fedmeadow.common.names.numbering import check_same_numbers
from fedmeadow.common.text import some


def load_hub(name: str) -> Any:
    """Its splits, by name."""
    datasets = import_extra("datasets", "flwr-datasets", name)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a call that the user did not ask for
    try:
        return datasets.load_dataset(*re.split(":", name.removeprefix(HUB), maxsplit=1))
    except Exception as error:
        raise InputError(f"Could not load '{name}': {explain(error)}") from None


def read_hub(name: str, files: list[Path], reading: Reading) -> Source:
    """`files` are those of a data set on this machine."""
    loaded = load_hub(name)
    datasets = import_extra("datasets", "flwr-datasets", name)
    train = next((split for split in TRAIN if split in loaded), None)
    if train is None:
        raise InputError(f"{name} has no split 'train'. It has: {some(loaded)}.")
    headings = loaded[train].column_names
    reading.check_has_named(name, headings)
    if reading.finding_columns:
        raise InputError(f"data.label-column: download {name}, to take a column for each finding.")
    if reading.column("split"):
        raise InputError(f"data.split-column: {name} is read in the splits that it declares.")
    found = {m: reading.find(name, headings, m) for m in ("image", "label", "site", "group")}
    columns = {meaning: headings[place] for meaning, place in found.items() if place is not None}
    missing = sorted({"image", "label"} - columns.keys())
    if missing:
        raise InputError(f"{name} has no column '{missing[0]}'. It has: {some(headings, 10)}.")
    _check_stored_names(files, reading)
    hidden = [
        n for n in TEST if n in loaded and all(v in (-1, None) for v in loaded[n][columns["label"]])
    ]
    test, *others = [n for n in TEST if n in loaded and n not in hidden] or [""]
    tables = {split: loaded[split] for split in (train, test) if split}
    kind = loaded[train].features[columns["label"]]
    names = getattr(getattr(kind, "feature", kind), "names", None)  # a list has its items' names
    values = [list(table[columns["label"]]) for table in tables.values()]
    third = next((split for split in others if split in VALIDATION), None)
    validation = list(loaded[third][columns["label"]]) if third else None
    targets = read_targets(name, values, names, reading, validation)
    classes = targets.classes
    labels = targets.labels
    notes = targets.notes

    def make(split: str, numbers: Any) -> Split:
        table = loaded[split].cast_column(columns["image"], datasets.Image(decode=False))
        sites, groups = (
            list(map(str, table[columns[m]])) if m in columns else [] for m in ("site", "group")
        )
        cells = table.select_columns(columns["image"])
        return Split(numbers, lambda: _images(f"{name}, {split}", cells), sites, groups)

    first, *second = map(make, tables, labels)
    held = make(third, labels[-1]) if third else None
    notes += [f"Left out of {name}, since it has no labels: the split '{n}'." for n in hidden]
    splits = [
        usual
        for usual, table in zip(("train", "test"), tables.values(), strict=False)
        for _ in range(len(table))
    ]
    doubts = [
        doubt
        for heading, kind in loaded[train].features.items()
        if not (reading.column("group") or "group" in columns or heading in columns.values())
        if isinstance(kind, datasets.Value) and "binary" not in kind.dtype
        for cells in [[str(v) * (v is not None) for t in tables.values() for v in t[heading]]]
        for doubt in judge_column(name, heading, cells, splits, notes)
    ]
    return Source(
        classes,
        first,
        second[0] if second else None,
        tuple(notes),
        validation=held,
        doubts=tuple(doubts),
    )


def _check_stored_names(files: list[Path], reading: Reading) -> None:
    """The library takes the first Parquet file's names for all the files of a subset."""
    from fedmeadow.common.data.files.parquet_file import ParquetFile  # Arrow is slow to import

    subsets: dict[tuple[str, ...], dict[Path, list[str]]] = {}
    for file in (file for file in files if file.suffix == ".parquet"):
        folders = tuple(part for part in file.parent.parts if not names_split(part))
        subsets.setdefault(folders, {})[file] = ParquetFile(file, reading).stored_names("label")
    for stored in subsets.values():
        check_same_numbers(stored, f"Name the folder without '{HUB}' to match them by name.")


def _images(origin: str, table: Any) -> Iterator[RawImage]:
    for number, row in enumerate(table):
        [cell] = row.values()
        if not cell:
            raise InputError(f"{origin}, row {number}: the image is missing.")
        yield f"{origin}, row {number}", cell["bytes"] or Path(cell["path"])
