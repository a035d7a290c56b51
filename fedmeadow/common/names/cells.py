"""The classes, sites, groups and splits that a source's cells name."""

import re
import unicodedata
from collections.abc import Iterable

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.column_roles import TEST, TRAIN, usual_split
from fedmeadow.common.names.spelling import class_key, is_missing, means_missing, tidy_name

_WAYS_OUT = {
    "label": " If it is a class, list the classes in data.classes.",
    "site": " If it is a site, name its column with data.site-column.",
    "group": " If not all images have one, name its column with data.group-column.",
}


def as_text(value: object) -> str:
    """Return a stored value as text. Bytes that are not UTF-8 stay visible, and distinct."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def index_classes(names: Iterable[str]) -> tuple[list[str], dict[str, int]]:
    """Return the distinct names in natural order, and each spelling's place among them."""
    spellings = sorted(set(names))
    shown = {class_key(name): tidy_name(name) for name in spellings}
    keys = sorted(shown, key=_natural_order)
    places = {key: place for place, key in enumerate(keys)}
    return [shown[key] for key in keys], {name: places[class_key(name)] for name in spellings}


def _natural_order(name: str) -> tuple[list[str], str]:
    pieces = re.split(r"(\d+)", name)
    return [piece.zfill(20) if piece.isdigit() else piece for piece in pieces], name


def name_in_cell(where: str, meaning: str, cell: str, is_vouched: bool = False) -> str:
    """Return the label, site, group or split that a typed cell means.

    A spreadsheet may have reformatted a name that looks like a number. That is undone where it is
    certain, and refused where it is not. A gap is refused too.

    Args:
        where: The cell's place, for an error.
        meaning: What its column holds.
        cell: Its text.
        is_vouched: Whether the user has listed this label, or named this column of sites.
    """
    has_thousands = re.fullmatch(r"[1-9]\d{0,2}([,.\s]\d{3})+", cell)
    is_rounded = re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", cell)
    is_gap = is_missing(cell)
    may_be_a_name = is_gap and not means_missing(cell)  # such as NA, for North America
    if is_vouched and meaning == "label" and cell and (has_thousands or is_rounded or is_gap):
        return cell
    if is_vouched and meaning == "site" and may_be_a_name:
        return cell
    if is_gap or re.search(r"[\0-\x08\n-\x1f]", cell):
        way_out = _WAYS_OUT.get(meaning, "") if meaning == "group" or may_be_a_name else ""
        raise InputError(
            f"{where}: {cell[:40]!r} is no {meaning}. Mend or remove the row.{way_out}"
        )
    if is_rounded or (has_thousands and meaning == "label"):
        way_out = _WAYS_OUT["label"] if meaning == "label" else ""
        raise InputError(
            f"{where}: the {meaning} '{cell}' is a number that may have been rounded or "
            f"reformatted. Write it in plain digits, in a column formatted as text.{way_out}"
        )
    digits = re.sub(r"\D", "", cell) if has_thousands else re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
    return unicodedata.normalize("NFKC", digits) if digits.isdecimal() else cell


def split_in_cell(where: str, cell: str) -> str:
    """Return "train", "test" or "val" for a cell in a column of splits, and refuse any other."""
    split = usual_split(name_in_cell(where, "split", cell))
    if not split:
        raise InputError(f"{where}: no split '{cell}'. {suggest(cell, TRAIN + TEST)}")
    return split
