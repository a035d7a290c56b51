"""What every reader returns, and the rules that all of them share."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import class_key, means_missing, note_merged, tidy_name
from fedmeadow.common.text_file import read_text_file

MOST_CLASSES = 10_000
# Unused numbers in a row: before a rare last label, and anywhere. A site may well skip some.
_STRAY_GAP = 50
_WIDEST_GAP = 1000
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")

# Where it came from, for messages; and a file, a file's bytes, or uint8 or uint16 pixels.
RawImage = tuple[str, Path | bytes | Array]


@dataclass(frozen=True)
class Split:
    labels: Array  # a number an example, or a row of 0 and 1 with one a finding
    images: Callable[[], Iterator[RawImage]]
    # By example, or empty if the source does not say.
    sites: Sequence[str] = ()
    groups: Sequence[str] = ()

    def only(self, chosen: Sequence[bool]) -> "Split":
        return Split(
            self.labels[np.array(chosen, bool)],
            lambda: compress(self.images(), chosen),
            list(compress(self.sites, chosen)),
            list(compress(self.groups, chosen)),
        )


@dataclass(frozen=True)
class Source:
    classes: list[str]
    train: Split
    test: Split | None = None
    notes: tuple[str, ...] = ()
    inner_names: tuple[str, ...] = ()  # of folders that recur inside the class folders
    ranked_groups: bool = False  # whether the groups are numbers from 0, whose order is kept
    validation: Split | None = None  # only beside a test split
    basis: str = ""  # where the labels came from, if there was a choice
    # Evidence against this reading, each with the key that settles it. It refuses a strict run.
    doubts: tuple[str, ...] = ()
    class_doubts: tuple[str, ...] = ()  # those that listing the classes settles


def array_split(origin: str, images: Array, labels: Array) -> Split:
    if len(images) != len(labels):
        raise InputError(f"{origin} has {len(images)} images but {len(labels)} labels.")
    return Split(labels, lambda: ((f"{origin}, image {i}", im) for i, im in enumerate(images)))


def list_files(path: Path) -> list[Path]:
    """Every file at or below `path` that is not hidden, in the same order on every machine."""
    return sorted(_walk(path, ()), key=lambda file: file.parts) if path.is_dir() else [path]


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        raise InputError(f"{folder} is a link to a folder that contains it.")
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), (*above, real))
        else:
            yield Path(entry.path)


def index_classes(names: Iterable[str]) -> tuple[list[str], dict[str, int]]:
    """The classes in natural order, and each spelling's label."""
    spellings = sorted(set(names))
    shown = {class_key(name): tidy_name(name) for name in spellings}
    keys = sorted(shown, key=_natural_order)
    labels = {key: label for label, key in enumerate(keys)}
    return [shown[key] for key in keys], {n: labels[class_key(n)] for n in spellings}


def _natural_order(name: str) -> tuple[list[str], str]:
    return [
        piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)
    ], name


def listed_classes(folder: Path) -> tuple[list[str] | None, list[str]]:
    """The names in classes.txt, where line N names label N; and notes."""
    file = folder / "classes.txt"
    if not file.is_file():
        return None, []
    saved = read_text_file(file)
    names = [tidy_name(line) for line in saved.text.rstrip("\x1a").rstrip().split("\n")]
    for line, name in enumerate(names, start=1):
        if not name:
            raise InputError(f"{file}, line {line}: the class has no name.")
        if "\0" in name:
            raise InputError(f"{file}, line {line}: not UTF-8 text. Save it as UTF-8.")
    return names, saved.notes


def as_text(value: object) -> str:
    """Bytes that are not UTF-8 stay visible, and apart from each other."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def name_labels(
    origin: Path | str, values: list[list[object]], names: list[str] | None
) -> tuple[list[str], list[Array], list[str]]:
    """The classes, each split's labels, and notes; from text, or numbers that `names` may name."""
    flat = [value for split in values for value in split]
    if flat and all(isinstance(value, str | bytes) for value in flat):
        text = {value: as_text(value) for value in set(flat)}
        classes, index = index_classes(text.values())
        if "" in classes:
            raise InputError(f"{origin} holds an empty label.")
        for name in filter(means_missing, classes):
            raise InputError(f"{origin}: '{name}' is no label. Mend or remove those examples.")
        labels = [np.array([index[text[v]] for v in split], int) for split in values]
        return classes, labels, note_merged(origin, "class", index)
    if all(isinstance(v, int | float) and abs(v) < 2**62 and v == int(v) for v in flat):
        labels = [np.array(split, dtype=np.int64) for split in values]
        return name_numbered_classes(origin, labels, names), labels, []
    raise InputError(f"The labels in {origin} must be all whole numbers or all text.")


def name_numbered_classes(
    origin: Path | str, labels: list[Array], names: list[str] | None
) -> list[str]:
    """`names` checked against the labels or, without them, the labels' own numbers."""
    lowest = min(int(split.min(initial=0)) for split in labels)
    highest = max(int(split.max(initial=0)) for split in labels)
    if lowest < 0:
        raise InputError(f"{origin} holds the label {lowest}. Labels count from 0.")
    check_class_count(origin, highest + 1)
    if names is not None and highest >= len(names):
        raise InputError(f"{origin} holds the label {highest} but names {len(names)} classes.")
    if not names:
        _check_gaps(origin, np.concatenate(labels))
    return names or [str(label) for label in range(highest + 1)]


def _check_gaps(origin: Path | str, labels: Array) -> None:
    """Every number up to the highest becomes a class, so a code for "unknown" would make many."""
    held, counts = np.unique(labels, return_counts=True)
    for place, gap in enumerate(np.diff(held.astype(int), prepend=-1) - 1):
        is_stray = (
            gap >= _STRAY_GAP
            and 2 <= place > held[place - 1] / 2
            and len(held) - place <= 2
            and counts[place:].sum() <= len(labels) / 4
        )
        if is_stray or gap >= _WIDEST_GAP:
            raise InputError(
                f"{origin} holds the label {held[place]}, and none of the {gap:,} numbers below "
                'it, each of which would become a class. If it means "unknown", remove its '
                "examples. Otherwise write the labels as text, or name them all in classes.txt."
            )


def check_class_count(origin: Path | str, count: int) -> None:
    if count > MOST_CLASSES:
        raise InputError(f"{origin} has {count:,} classes. The limit is {MOST_CLASSES:,}.")


def check_names(origin: Path | str, names: Iterable[str]) -> None:
    """A name that is not UTF-8 on disk, as from some zip files, could not be stored or sent."""
    for name in (name for name in names if re.search("[\ud800-\udfff]", name)):
        raise InputError(f"{origin}: the name {name!a} is not UTF-8. Rename that folder.")
