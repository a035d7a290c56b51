"""The scheme `column`: the data says which site holds each example."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.readers.folder_tables import FolderTables, tables_in
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.reading import USUAL, Reading
from fedmeadow.common.data.rows.files import row_files
from fedmeadow.common.data.source import check_names, index_classes, list_files
from fedmeadow.common.data.survey import Survey
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.kinds import kind_of
from fedmeadow.common.names.column_roles import names_split, split_in
from fedmeadow.common.names.spelling import (
    bare_key,
    class_key,
    means_missing,
    note_merged,
    note_missing,
    spellings,
)
from fedmeadow.common.text import some


def list_sites(sources: list[str], reading: Reading = USUAL) -> tuple[list[str], list[str]]:
    """The sources, of which one folder stands for the folders in it; and notes."""
    if len(sources) > 1 or not (root := Path(sources[0])).is_absolute() or not root.is_dir():
        return sources, []
    rows = row_files(root)
    if rows and kind_of(str(root), reading) != "images":
        return _sites_of_rows(root, rows), []
    files = [file.relative_to(root) for file in list_files(root)]
    folders = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    loose = [file for file in files if len(file.parts) == 1]
    if not folders or any(file.suffix.lower() == ".parquet" for file in loose):
        return sources, []
    shared = [file for file in files if len(file.parts) == 1 or names_split(file.parts[0])]
    tables = FolderTables(tables_in(root, [root / f for f in shared]), ImageIndex(root), reading)
    named = reading.named.keys() & {"label", "site"} or reading.finding_columns
    if (
        tables.manifest
        or (tables.labelled and named)
        or any(
            table.place("site") is not None
            for table in (tables.listed if named else tables.labelled)
        )
    ):
        return sources, []
    check_names(root, folders)
    splits = list(filter(names_split, folders))
    if splits:
        raise InputError(
            f"{root / splits[0]} is a split, not a site. Use SITE/train/CLASS/image "
            "and SITE/test/CLASS/image, or SITE/CLASS/image."
        )
    note = f"Left out of {root}, as in no site's folder: {some(map(str, loose))}."
    return [str(root / folder) for folder in folders], [note] if loose else []


def _sites_of_rows(root: Path, files: list[Path]) -> list[str]:
    """Each file or folder at the top is a site, unless its name makes it a split."""
    entries = sorted({root / file.relative_to(root).parts[0] for file in files})
    if len(entries) == 1 or any(split_in(entry.stem) for entry in entries):
        return [str(root)]
    check_names(root, [entry.name for entry in entries])
    return list(map(str, entries))


def number_sites(surveys: Mapping[str, Survey]) -> tuple[list[str], Array, list[str]]:
    """The sites' names, each example's site, and notes. A source without sites is one."""
    if len(surveys) == 1 and not next(iter(surveys.values())).sites:
        raise InputError(
            f'partition.scheme = "column" finds no sites in {next(iter(surveys))}. It needs a '
            "column 'site' or data.site-column, a folder with one folder a site, or a list of "
            "sources."
        )
    column = [
        site
        for title, survey in surveys.items()
        for site in survey.sites or [title] * len(survey.labels)
    ]
    names, numbers = index_classes(column)
    for title, survey in surveys.items():
        for site in filter(means_missing, sorted(set(survey.sites))):
            raise InputError(f"{title}: '{site}' is no site. Mend or remove those examples.")
    notes = note_merged("the data", "site", numbers) + note_missing("the data", "site", names)
    split = spellings(names, bare_key)
    if split:
        notes.append(
            f"These are read as different sites: {some(split, separator='; ')}. If they are one, "
            "write it in one way."
        )
    return names, np.array([numbers[site] for site in column]), notes


def classes_by_site(surveys: Mapping[str, Survey]) -> dict[str, list[str]]:
    """The classes of which each site has examples, where the data names its sites."""
    held: dict[str, list[str]] = {}
    titles: dict[str, str] = {}
    for survey in (survey for survey in surveys.values() if survey.sites and not survey.several):
        for site, label in sorted(set(zip(survey.sites, survey.labels, strict=True))):
            title = titles.setdefault(class_key(site), f"The site '{site}'")
            held.setdefault(title, []).append(survey.classes[label])
    return held
