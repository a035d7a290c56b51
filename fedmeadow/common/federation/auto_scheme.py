"""The scheme `auto`: whether the data names its sites, and so is read as under `column`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.index import Index
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.sites import list_sites
from fedmeadow.common.names.column_roles import split_in
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

# A column with more values than this, and fewer examples for each, names people and not sites.
_MANY_SITES = 20
_FEW_EXAMPLES = 10
_MOST_NUMBERED_CLASSES = 10
_SHARD = re.compile(r"(part|shard|chunk)[-_. ]?\d+.*|.*\d+[-_]of[-_]\d+.*", re.IGNORECASE)
_DIAGNOSIS = re.compile(
    r"(ab)?normal|benign|malignant|healthy|controls?|pos|neg|(posi|nega)tive|no"
)

IndexOf = Callable[[str], Index]


def names_sites(
    experiment: Experiment, reading: Reading, index_of: IndexOf, notices: Notices
) -> bool:
    """Return whether the sources name their sites: by their files or folders, or in a column.

    Args:
        experiment: The run's settings.
        reading: How they have the sources read.
        index_of: Returns the examples of a source, or of a file or folder in it.
        notices: Is told what was taken for sites, where that could be meant otherwise.
    """
    sources = reading.data.sources
    parts = _parts(sources, reading)
    if len(parts) > 1 and _are_sites(parts, parts != sources, reading, index_of, notices):
        return True
    indexes = list(map(index_of, sources))
    if not all(index.sites for index in indexes):
        return False
    if experiment.privacy.epsilon:  # no example may have a say, so the heading alone decides
        return True
    cells = [site for index in indexes for site in index.sites[index.part()]]
    sites = len(set(map(class_key, set(cells))))
    are_people = sites > _MANY_SITES and len(cells) < _FEW_EXAMPLES * sites
    return sites > 1 and ("site" in reading.named or not are_people)


def _parts(sources: list[str], reading: Reading) -> list[str]:
    """Return the files or folders that could each be a site."""
    try:
        parts = list_sites(sources, reading, Notices())
    except InputError:  # such as folders of splits, which are read as one source
        return []
    for path in map(Path, parts):
        # A published data set has a name in place of a path, and is a domain.
        if not path.is_absolute() or split_in(path.stem) or _SHARD.fullmatch(path.stem):
            return []
    return parts


def _are_sites(
    parts: Sequence[str], in_one_folder: bool, reading: Reading, index_of: IndexOf, notices: Notices
) -> bool:
    """Return whether each part is a labelled source by itself, and not a class."""
    names = [Path(part).stem for part in parts]
    classes = {class_key(name) for name in (*reading.data.classes, *reading.data.rename)}
    if classes & set(map(class_key, names)):
        return False
    try:
        indexes = list(map(index_of, parts))
    except InputError:  # a true fault shows again when the source is read whole
        return False
    if not indexes[0].targets.has_classes:
        return True
    holders = Counter(class_key(name) for index in indexes for name in index.targets.names)
    shared = sorted(name for name, count in holders.items() if count > 1)
    if not (in_one_folder and all(Path(part).is_dir() for part in parts)):
        return bool(shared) or any(len(index.targets.names) > 1 for index in indexes)
    # The folders may be classes, and those inside them patients, stains or the like.
    if not shared or len(holders) == 1 or _may_be_classes(names, list(holders)):
        return False
    if not reading.data.classes:
        notices.note(
            f"The folders {some(names)} are read as sites, with the classes {some(shared)}. If "
            "they are the classes themselves, list them in data.classes."
        )
    return True


def _may_be_classes(outer: Sequence[str], inner: Sequence[str]) -> bool:
    """Return whether the outer folders are named as diagnoses are, or the inner as patients."""
    if any(_DIAGNOSIS.fullmatch(class_key(name)) for name in outer):
        return True
    return len(inner) > _MOST_NUMBERED_CLASSES and _are_numbered(inner) and not _are_numbered(outer)


def _are_numbered(names: Sequence[str]) -> bool:
    return len({re.sub(r"\d+", "", name) for name in names}) == 1
