"""Tables of labels: each image's path or id, its label, and perhaps a site, split and group."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fedmeadow.common.data.labels.groups import judge_column
from fedmeadow.common.data.readers.entries import Entry, Listing
from fedmeadow.common.data.readers.image_index import ImageIndex
from fedmeadow.common.data.readers.image_table import ImageTable, cell_value, open_table
from fedmeadow.common.data.reading import MEANINGS, NONE, Reading
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.column_roles import TEST, TRAIN, heading_key, usual_split
from fedmeadow.common.names.spelling import is_missing
from fedmeadow.common.text import some

_Lines = dict[Path, tuple[Entry, Path, int, Sequence[str]]]  # by file: its table, line and cells


def read_manifest(file: Path, reading: Reading) -> Listing:
    table = open_table(file, ImageIndex(file.parent), reading)
    if table:
        reading.check_has_named(file, table.headings)
    if not table or table.path is None:
        raise InputError(
            f"{file} has no row of headings with the columns 'path' and 'label', and no column "
            "that names images in or below its folder. Name the columns with data.path-column and "
            "data.label-column. To train on the table's own values, set data.kind."
        )
    if not table.has_labels:
        raise InputError(f"{file} has no column 'label'. {table.how_to_label()}")
    return read_tables([table], [], reading)


def read_tables(
    tables: Sequence[ImageTable], others: Sequence[ImageTable], reading: Reading
) -> Listing:
    """`tables` hold the labels, and `others` may say more of the same images."""
    first = tables[0]
    place = first.place("label")
    several = any(table.several for table in tables)
    each = f"a column for each {'finding' if several else 'class'}"
    columns = each if place is None else f"the column '{first.headings[place]}'"
    listing = Listing([], f"labels from {columns} of {some(t.file.name for t in tables)}")
    listing.tables += [table.file for table in tables]
    listing.findings += [first.headings[place] for place in first.flags] if several else []
    lines: _Lines = {}
    for table in tables:
        _read_rows(table, listing, lines, table.split if len(tables) > 1 else "", several)
    if not any("split" in entry.cells for entry in listing.entries):
        _split_by_paths(listing, first.index, reading)
    for entry in listing.entries if len(tables) > 1 else ():
        entry.cells.setdefault("split", "train")
    listing.notes += _note_links(first.file, lines)
    add_columns(listing, [*tables, *others], reading)
    return listing


def add_columns(listing: Listing, tables: Sequence[ImageTable], reading: Reading) -> None:
    """The columns that the user has named, from any table; and doubts about the other columns."""
    entries = {entry.file: entry for entry in listing.entries}
    for meaning in (m for m in ("site", "split", "group") if m in reading.named):
        having = [(t, place) for t in tables if (place := t.place(meaning)) is not None]
        if not having:
            raise InputError(
                f"data.{meaning}-column: no table of these images has a column "
                f"'{reading.column(meaning)}'. They have: "
                f"{some({h: 0 for t in tables for h in t.headings if h}, 20) or 'none'}."
            )
        lacking = {file: e for file, e in entries.items() if meaning not in e.cells}
        for table, place in having if lacking else ():
            listing.tables.append(table.file)
            for number, ((_, row), file) in enumerate(zip(table.rows, table.files, strict=True)):
                if file in lacking and not (meaning == "group" and is_missing(row[place])):
                    origin = table.frame.where(number)
                    lacking[file].cells[meaning] = _value(origin, meaning, row[place], reading)
        rest = [entry for entry in lacking.values() if meaning not in entry.cells]
        if rest:
            if meaning != "group":
                raise InputError(f"data.{meaning}-column: no table has a row for {rest[0].file}.")
            listing.notes.append(
                f"{len(rest):,} images have no group, so each is split on its own."
            )
            for number, entry in enumerate(rest):
                entry.cells["group"] = f"(no group, {number})"
    if reading.column("group") != NONE and not any("group" in e.cells for e in listing.entries):
        for table in tables:
            _doubt_columns(table, listing, entries)


def _doubt_columns(table: ImageTable, listing: Listing, entries: dict[Path, Entry]) -> None:
    used = {table.path, *table.flags, *map(table.place, ("label", "site", "split"))}
    free = [n for n, heading in enumerate(table.headings) if heading and n not in used]
    if not free:
        return
    rows = {f: row for f, (_, row) in zip(table.files, table.rows, strict=True) if f in entries}
    splits = [entries[file].split for file in rows if file]
    for place in free:
        values = ["" if is_missing(row[place]) else row[place] for row in rows.values()]
        listing.doubts += judge_column(
            table.file, table.headings[place], values, splits, listing.notes
        )


def _read_rows(
    table: ImageTable, listing: Listing, lines: _Lines, split: str, several: bool
) -> None:
    reading = table.reading
    real = cache(Path.resolve)
    repeats = 0
    found = {meaning: table.place(meaning) for meaning in MEANINGS} | {"path": table.path}
    columns = {meaning: place for meaning, place in found.items() if place is not None}
    unlabelled = _test_is_unlabelled(table, columns, split)
    marks = _marks(table, listing.findings)
    for number, (line, row) in enumerate(table.rows):
        origin = table.frame.where(number)
        own = split
        if "split" in columns:
            own = _value(origin, "split", row[columns["split"]], reading)
        if unlabelled and own == "test":
            continue
        cells = {
            meaning: row[at]
            if several and meaning == "label"
            else _value(origin, meaning, row[at], reading)
            for meaning, at in columns.items()
            if not (meaning == "group" and "group" in reading.named and is_missing(row[at]))
        }
        cells |= {"split": own} if own else {}
        cells |= {"label": table.flagged(number)} if table.flags and not several else {}
        path = cells.pop("path")
        file = table.index.find(origin, table.file.parent, path, own or table.split)
        entry = Entry(f"{file} ({origin})", file, cells, marks[number] if marks else [])
        first = lines.setdefault(real(file.parent) / file.name, (entry, table.file, line, row))
        if first[0] is entry:
            listing.entries.append(entry)
            continue
        same_image = (
            first[0].cells | {"label": ""} == cells | {"label": ""}
            and first[3] != row
            and file == first[0].file
            and first[3][columns["path"]] == row[columns["path"]]
        )
        differs = (first[0].cells.get("label"), first[0].marks) != (cells.get("label"), entry.marks)
        if not same_image or (differs and not reading.several):
            where = f"{table.frame.unit} {first[2]}"
            if first[1] != table.file:
                where += f" of {first[1]}"
            hint = (
                ' If each row adds a finding, set data.task = "multi-label".' if same_image else ""
            )
            raise InputError(f"{origin}: '{path}' stands on {where} already.{hint}")
        repeats += 1  # a row for each box, remark or finding
        first[0].marks[:] = map(max, first[0].marks, entry.marks)
        if differs and "label" in cells:
            first[0].more_labels.append(cells["label"])
    used = {*columns.values(), *table.flags}
    unused = [name for place, name in enumerate(table.headings) if name and place not in used]
    notes = {
        f"Columns of {table.file} that are not used: {some(unused)}.": unused,
        f"{repeats:,} rows of {table.file} repeat an image, which counts once.": repeats,
        f"Left out of {table.file}, since they have no labels: its test rows.": unlabelled,
    }
    listing.notes += table.marks[1] if table.flags else []
    listing.notes += [*table.frame.notes, *(note for note, applies in notes.items() if applies)]


def _marks(table: ImageTable, findings: list[str]) -> list[list[int]]:
    """By row, in the order of the first table's `findings`."""
    if not findings:
        return []
    own = [heading_key(table.headings[place]) for place in table.flags]
    if sorted(own) != sorted(wanted := list(map(heading_key, findings))):
        raise InputError(f"{table.file} must have the same findings as columns: {some(findings)}.")
    return list(table.marks[0][:, list(map(own.index, wanted))].tolist())


def _test_is_unlabelled(table: ImageTable, columns: dict[str, int], split: str) -> bool:
    """As in a competition, which keeps those labels to itself."""
    if "label" not in columns:
        return False
    tested = set[str]()
    others = set[str]()
    for _, row in table.rows:
        own = usual_split(row[columns["split"]]) if "split" in columns else split
        (tested if own == "test" else others).add(row[columns["label"]])
    return bool(tested) and tested <= {"", "-1"} - others


def _value(origin: str, meaning: str, cell: str, reading: Reading) -> str:
    value = cell_value(origin, meaning, cell, reading)
    if meaning != "split":
        return value
    split = usual_split(value)
    if not split:
        raise InputError(f"{origin}: no split '{value}'. {suggest(value, TRAIN + TEST)}")
    return split


def _split_by_paths(listing: Listing, index: ImageIndex, reading: Reading) -> None:
    splits = [index.split_of(entry.file) for entry in listing.entries]
    if reading.column("split") or "train" not in splits or not {"test", "val"} & set(splits):
        return
    if all(splits):
        listing.basis += ", and splits from the images' folders"
        for entry, split in zip(listing.entries, splits, strict=True):
            entry.cells["split"] = split
    else:
        listing.doubts.append(
            "Some images lie in folders named for a split, and "
            f"{listing.entries[splits.index('')].file} "
            'does not. Name a column of splits with data.split-column, or set that to "none" to '
            "split all images anew."
        )


def _note_links(manifest: Path, lines: _Lines) -> list[str]:
    """Not refused: tools such as DVC link equal images to one file by themselves."""
    firsts = dict[tuple[int, int], int]()
    pairs = []
    for file, (_, _, line, _) in lines.items():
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
