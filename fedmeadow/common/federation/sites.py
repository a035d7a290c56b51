"""The scheme `column`: the data says which site holds each example."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.folders import check_names, list_files
from fedmeadow.common.data.index import Index
from fedmeadow.common.data.readers.folder_tables import FolderTables, tables_in
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.rows.files import row_files
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.kinds import kind_of
from fedmeadow.common.names.cells import index_classes
from fedmeadow.common.names.column_roles import names_split, split_in
from fedmeadow.common.names.spelling import (
    bare_key,
    class_key,
    means_missing,
    note_merged,
    note_missing,
    spellings,
)
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some


def list_sites(sources: list[str], reading: Reading, notices: Notices) -> list[str]:
    """Return the sources, of which a single folder may stand for the folders or files in it."""
    root = Path(sources[0])
    if len(sources) > 1 or not root.is_absolute() or not root.is_dir():
        return sources
    rows = row_files(root)
    if rows and kind_of(str(root), reading) != "images":
        return _sites_of_rows(root, rows)
    files = [file.relative_to(root) for file in list_files(root)]
    folders = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    loose = [file for file in files if len(file.parts) == 1]
    if not folders or any(file.suffix.lower() == ".parquet" for file in loose):
        return sources
    shared = [root / file for file in files if len(file.parts) == 1 or names_split(file.parts[0])]
    if _has_shared_table(root, shared, reading):
        return sources
    check_names(root, folders)
    splits = list(filter(names_split, folders))
    if splits:
        raise InputError(
            f"{root / splits[0]} is a split, not a site. Use SITE/train/CLASS/image "
            "and SITE/test/CLASS/image, or SITE/CLASS/image."
        )
    if loose:
        notices.note(f"Left out of {root}, as in no site's folder: {some(map(str, loose))}.")
    return [str(root / folder) for folder in folders]


def _has_shared_table(root: Path, files: list[Path], reading: Reading) -> bool:
    """Say whether a table among the `files` gives the labels or the sites of all the folders."""
    tables = FolderTables(tables_in(root, files), ImageIndex(root), reading)
    is_named = bool(reading.named.keys() & {"label", "site"} or reading.finding_columns)
    if tables.manifest or (tables.labelled and is_named):
        return True
    candidates = tables.listed if is_named else tables.labelled
    return any(table.place("site") is not None for table in candidates)


def _sites_of_rows(root: Path, files: list[Path]) -> list[str]:
    """Each file or folder at the top is a site, unless its name makes it a split."""
    entries = sorted({root / file.relative_to(root).parts[0] for file in files})
    if len(entries) == 1 or any(split_in(entry.stem) for entry in entries):
        return [str(root)]
    check_names(root, [entry.name for entry in entries])
    return list(map(str, entries))


def number_sites(indexes: Mapping[str, Index], notices: Notices) -> tuple[list[str], list[Array]]:
    """Return the sites' names, and each source's rows' sites. A source that names none is one."""
    if len(indexes) == 1 and not any(index.sites for index in indexes.values()):
        raise InputError(
            f'partition.scheme = "column" finds no sites in {some(indexes)}. It needs a column '
            "'site' or data.site-column, a folder with one folder a site, or a list of sources."
        )
    written = set[str]()
    for title, index in indexes.items():
        named = set(index.sites[index.part()])
        missing = list(filter(means_missing, named))
        if missing:
            raise InputError(
                f"{title}: '{min(missing)}' is no site. Mend or remove those examples."
            )
        written |= named or {title}
    names = index_classes(written)[0]
    note_merged("the data", "site", written, notices)
    note_missing("the data", "site", names, notices)
    alike = spellings(names, bare_key)
    if alike:
        notices.note(
            f"These are read as different sites: {some(alike, separator='; ')}. If they are one, "
            "write it in one way."
        )
    places = {class_key(name): place for place, name in enumerate(names)}
    homes = []
    for title, index in indexes.items():
        column = index.sites or [title] * len(index.inputs)
        numbers = {site: places[class_key(site)] for site in set(column)}
        homes.append(np.array([numbers[site] for site in column]))
    return names, homes
