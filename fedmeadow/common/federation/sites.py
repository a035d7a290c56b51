"""The scheme `column`: the data says which site holds each example."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.index import Index
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.kinds import kind_of
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.names.cells import index_classes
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
    modality = modality_named(kind_of(str(root), reading))
    return list(map(str, modality.site_sources(root, reading, notices)))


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
    site_numbers = []
    for title, index in indexes.items():
        column = index.sites or [title] * len(index.inputs)
        numbers = {site: places[class_key(site)] for site in set(column)}
        site_numbers.append(np.array([numbers[site] for site in column]))
    return names, site_numbers
