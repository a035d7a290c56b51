"""Hugging Face data sets, as `hf:OWNER/NAME` or `hf:OWNER/NAME:SUBSET`."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fedmeadow.common.config.data_table import HUB
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.listing import Listing, RawImage, SpareColumn
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.names.class_names import check_same_numbers
from fedmeadow.common.names.column_roles import TEST, TRAIN, names_split, usual_split
from fedmeadow.common.text import some


def load_hub(name: str) -> Any:
    """Return the data set's splits, by name."""
    datasets = import_extra("datasets", "flwr-datasets", name)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a call that the user did not ask for
    try:
        return datasets.load_dataset(*re.split(":", name.removeprefix(HUB), maxsplit=1))
    except Exception as error:
        raise InputError(f"Could not load '{name}': {explain(error)}") from None


def read_hub(name: str, files: list[Path], reading: Reading) -> Listing:
    """List a data set of images. `files` are its own, if it is on this machine."""
    loaded = load_hub(name)
    datasets = import_extra("datasets", "flwr-datasets", name)
    titles: dict[str, str] = {}
    for title in (*TRAIN, *TEST):
        if title in loaded:
            titles.setdefault(usual_split(title), title)
    if "train" not in titles:
        raise InputError(f"{name} has no split 'train'. It has: {some(loaded)}.")
    features = loaded[titles["train"]].features
    columns = _find_columns(name, list(features), reading)
    _check_stored_names(files, reading)
    label = features[columns["label"]]
    listing = Listing(name, label_heading=columns["label"])
    # A list has the names of its items.
    listing.label_names = getattr(getattr(label, "feature", label), "names", ())
    for split, title in titles.items():
        table = loaded[title].cast_column(columns["image"], datasets.Image(decode=False))
        sites, groups = (
            list(map(str, table[columns[meaning]])) if meaning in columns else []
            for meaning in ("site", "group")
        )
        origin = f"{name}, {title}"
        images = partial(_images, origin, table.select_columns(columns["image"]))
        listing.add(origin, list(table[columns["label"]]), split, images, sites, groups)

    def spare_columns() -> Iterator[SpareColumn]:
        for heading, kind in features.items():
            is_plain = isinstance(kind, datasets.Value) and "binary" not in kind.dtype
            if is_plain and heading not in columns.values():
                values = (value for title in titles.values() for value in loaded[title][heading])
                yield SpareColumn(name, heading, ["" if v is None else str(v) for v in values])

    listing.spare_columns = spare_columns
    return listing


def _find_columns(name: str, headings: list[str], reading: Reading) -> dict[str, str]:
    """Return the headings by meaning."""
    reading.check_has_named(name, headings)
    if reading.finding_columns:
        raise InputError(f"data.label-column: download {name}, to take a column for each finding.")
    if reading.column("split"):
        raise InputError(f"data.split-column: {name} is read in the splits that it declares.")
    columns = reading.find_all(name, headings, "image", "label", "site", "group")
    for meaning in ("image", "label"):
        if meaning not in columns:
            raise InputError(f"{name} has no column '{meaning}'. It has: {some(headings, 10)}.")
    return columns


def _check_stored_names(files: list[Path], reading: Reading) -> None:
    """The library takes the first Parquet file's names for all the files of a subset."""
    subsets: dict[tuple[str, ...], dict[Path, list[str]]] = {}
    for file in files:
        if file.suffix == ".parquet":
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
