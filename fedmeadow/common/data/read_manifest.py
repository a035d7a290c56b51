"""A CSV manifest: each image's path and label, and perhaps its site, split and group."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from fedmeadow.common.data.columns import TEST, TRAIN, find_column
from fedmeadow.common.data.source import Source, Split, index_classes
from fedmeadow.common.data.spelling import means_missing, note_merged
from fedmeadow.common.data.tables import Sheet, read_table
from fedmeadow.common.data.validation import labels_among
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.text import some

SUFFIXES = (".csv", ".tsv", ".txt")
_MEANINGS = ("path", "label", "site", "split", "group")
_MISSING = ("-", "?", "na", "null")  # in a file that people type, beside those of `means_missing`


@dataclass(frozen=True)
class _Entry:
    origin: str
    file: Path
    cells: dict[str, str]


def read_manifest(manifest: Path) -> tuple[Source, list[Path]]:
    """The source, and the image files that it names."""
    entries, notes = _read_entries(manifest)
    by_split: dict[str, list[_Entry]] = {}
    for entry in entries:
        if (name := entry.cells.get("split", "train").casefold()) not in TRAIN + TEST:
            raise InputError(f"{entry.origin}: no split '{name}'. {suggest(name, TRAIN + TEST)}")
        by_split.setdefault(_usual_name(name), []).append(entry)
    splits = [by_split.pop("train", []), by_split.pop("test", None) or by_split.pop("val", [])]
    classes, labels = index_classes(entry.cells["label"] for split in splits for entry in split)
    notes += note_merged(manifest, "class", labels)
    train, test = (_split(split, labels) for split in splits)
    held = by_split.get("val", [])
    names = [entry.cells["label"] for entry in held]
    validation = _split(held, dict(zip(names, labels_among(classes, names), strict=True)))
    source = Source(
        classes,
        train,
        test if splits[1] else None,
        tuple(notes),
        validation=validation if held else None,
    )
    return source, [entry.file for entry in entries]


def manifest_in(folder: Path) -> Path | None:
    """The folder's one CSV file, if that is a manifest."""
    files = [f for f in folder.glob("[!.]*") if f.suffix.lower() in SUFFIXES[:2] and f.is_file()]
    with suppress(InputError):
        return files[0] if len(files) == 1 and _table(files[0]) else None
    return None


def _table(file: Path) -> Sheet | None:
    def are_headings(cells: list[str]) -> bool:
        return all(find_column(file, cells, needed) is not None for needed in _MEANINGS[:2])

    return read_table(file, are_headings)


def _usual_name(split: str) -> str:
    return "train" if split in TRAIN else "test" if split.startswith("test") else "val"


def _read_entries(manifest: Path) -> tuple[list[_Entry], list[str]]:
    if not (table := _table(manifest)):
        raise InputError(f"{manifest} has no row of headings with the columns 'path' and 'label'.")
    headings, notes = table.headings, table.notes
    found = {meaning: find_column(manifest, headings, meaning) for meaning in _MEANINGS}
    columns = {meaning: place for meaning, place in found.items() if place is not None}
    entries, lines, listing, real = [], dict[Path, int](), cache(_listing), cache(Path.resolve)
    for line, row in table.rows:
        origin = f"{manifest}, line {line}"
        cells = {meaning: _value(origin, meaning, row[at]) for meaning, at in columns.items()}
        if not (file := _find(manifest.parent, cells["path"], listing)):
            raise InputError(
                f"{origin}: there is no file '{cells['path']}'. Paths start beside the manifest."
            )
        if (first := lines.setdefault(real(file.parent) / file.name, line)) != line:
            raise InputError(f"{origin}: '{cells['path']}' stands on line {first} already.")
        entries.append(_Entry(origin, file, cells))
    unused = [name for place, name in enumerate(headings) if name and place not in columns.values()]
    if unused:
        notes.append(f"Columns of {manifest} that are not used: {some(unused)}.")
    return entries, notes + _note_links(manifest, lines)


def _note_links(manifest: Path, lines: dict[Path, int]) -> list[str]:
    """Not refused: tools such as DVC link equal images to one file by themselves."""
    firsts, pairs = dict[tuple[int, int], int](), []
    for file, line in lines.items():
        status = file.stat()  # some file systems give no inode numbers
        if (
            status.st_ino
            and (first := firsts.setdefault((status.st_dev, status.st_ino), line)) < line
        ):
            pairs.append(f"{first} and {line}")
    note = (
        f"In {manifest}, these lines name one file in two ways: {some(pairs, separator='; ')}. "
        "If it is both trained and tested on, the scores are too high."
    )
    return [note] if pairs else []


def _value(origin: str, meaning: str, cell: str) -> str:
    """A name as it was meant, whatever a spreadsheet has made of one that looks like a number."""
    if cell.casefold() in _MISSING or means_missing(cell) or re.search(r"[\0-\x08\n-\x1f]", cell):
        raise InputError(f"{origin}: {cell[:40]!r} is no {meaning}. Mend or remove the row.")
    thousands = re.fullmatch(r"[1-9]\d{0,2}([,.\s]\d{3})+", cell)
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", cell) or (thousands and meaning == "label"):
        raise InputError(
            f"{origin}: the {meaning} '{cell}' is a number that may have been rounded or "
            "reformatted. Write it in plain digits, in a column formatted as text."
        )
    plain = re.sub(r"\D", "", cell) if thousands else re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
    return unicodedata.normalize("NFKC", plain) if plain.isdecimal() else cell


def _find(folder: Path, path: str, listing: Callable[[Path], dict[str, str]]) -> Path | None:
    """As written, or else as Windows and macOS would find it."""
    try:
        if (folder / path).is_file():
            return folder / path
        wanted = folder / path.replace("\\", "/")
        found = Path(wanted.anchor)
        for part in wanted.parts[1:]:
            found /= part if (found / part).exists() else listing(found).get(_fold(part), part)
        return found if found.is_file() else None
    except OSError:
        return None


def _listing(folder: Path) -> dict[str, str]:
    return {_fold(entry.name): entry.name for entry in sorted(folder.iterdir())}


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _split(entries: list[_Entry], labels: dict[str, int]) -> Split:
    def column(meaning: str) -> list[str]:
        return [entry.cells[meaning] for entry in entries if meaning in entry.cells]

    return Split(
        np.array([labels[label] for label in column("label")], int),
        lambda: ((f"{entry.file} ({entry.origin})", entry.file) for entry in entries),
        column("site"),
        column("group"),
    )
