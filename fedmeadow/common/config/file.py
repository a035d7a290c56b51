"""Experiment files and `--set` overrides, read into plain tables."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedmeadow.common.config.data_table import BUILT_IN, DATASET, HUB, TABLES
from fedmeadow.common.config.settings import GENERATOR
from fedmeadow.common.config.table import assign
from fedmeadow.common.config.upgrade import check_overrides
from fedmeadow.common.errors import InputError
from fedmeadow.common.text_file import read_text

_PATHS = ("data.source", "distill.proxy", "model.pretrained")
_LISTS_OF_NAMES = (
    "data.source",
    "data.label-column",
    "model.name",
    "data.drop-columns",
    "data.category-columns",
    "data.missing",
)
_SPELLINGS = {"optimizer": "optimiser"}  # in [train]
_DEEPEST = 32  # tables and lists inside each other; far more would exhaust the stack


def read_tables(file: Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's tables with `overrides` applied by dotted key, and absolute paths."""
    tables: dict[str, Any] = {}
    if file is not None:
        tables = _parse(file)
        train = tables.get("train")
        if isinstance(train, dict) and "optimiser" not in train:
            tables["train"] = {_SPELLINGS.get(key, key): value for key, value in train.items()}
        _anchor_paths(tables, file.parent)
        check_overrides(file, tables.get("format"), overrides)
    for key, value in overrides.items():
        assign(tables, usual_spelling(key), value)
    _check_depth("The experiment", tables)
    _anchor_paths(tables, Path.cwd())
    return tables


def usual_spelling(key: str) -> str:
    """Return a dotted key as the settings spell it."""
    table, _, name = key.partition(".")
    return f"train.{_SPELLINGS.get(name, name)}" if table == "train" and name else key


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the values of `--set KEY=VALUE` by key."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE, as in train.lr=0.01, but got '{assignment}'.")
        overrides[key] = parse_value(key, text)
    return overrides


def parse_variations(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Return the values of KEY=a,b by key. A comma inside brackets or quotes separates nothing."""
    variations: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (piece.strip() for piece in assignment.partition("="))
        values = re.findall(r"""(?:\[.*?\]|"[^"]*"|'[^']*'|[^,])+""", text)
        if not (key and values):
            raise InputError(f"Expected KEY=a,b, as in train.lr=0.01,0.1, but got '{assignment}'.")
        variations.setdefault(key, []).extend(parse_value(key, value.strip()) for value in values)
    return variations


def parse_value(key: str, text: str) -> Any:
    """Return `text` as a TOML value if it is one, and otherwise the text itself."""
    is_switch = text.lower() in ("true", "false")
    is_path = key in _PATHS and not (is_switch and key == "model.pretrained")
    if is_path and not text.startswith(("'", '"', "[")):
        return text  # a folder may well be called 2024
    if is_switch:
        return text.lower() == "true"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except RecursionError:
        raise _too_deep(f"The value of {key}") from None
    except ValueError:
        if key in _LISTS_OF_NAMES and text.startswith("[") and text.endswith("]"):
            return [name.strip() for name in text[1:-1].split(",")]  # [a,b] needs no quotes
    try:
        return float(text)  # TOML has no `.5`
    except ValueError:
        return text


def _parse(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:  # not only TOMLDecodeError: a number may have too many digits
        backslash = "\\" in str(error) or "hex" in str(error)
        hint = " Write a path with backslashes in 'single quotes'." if backslash else ""
        raise InputError(f"{file} is not valid TOML: {error}.{hint}") from None
    _check_depth(file, tables)
    return tables


def _check_depth(origin: Path | str, tables: dict[str, Any]) -> None:
    level: list[Any] = [tables]
    for _ in range(_DEEPEST):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict | list):
                inner += value.values() if isinstance(value, dict) else value
        level = inner
    if level:
        raise _too_deep(origin)


def _too_deep(origin: Path | str) -> InputError:
    return InputError(
        f"{origin} nests lists or tables {_DEEPEST} or more deep. Check its brackets and keys."
    )


def _anchor_paths(tables: dict[str, Any], folder: Path) -> None:
    def anchor(source: object) -> object:
        if isinstance(source, list):
            return list(map(anchor, source))
        return anchor_source(str(source), folder) if isinstance(source, str | Path) else source

    for name, key in (path.split(".") for path in _PATHS):
        table = tables.get(name)
        if (
            isinstance(table, dict)
            and key in table
            and (name, table[key]) != ("distill", GENERATOR)
        ):
            table[key] = anchor(table[key])
    model = tables.get("model")
    if isinstance(model, dict) and str(model.get("name")).startswith(HUB):
        model["name"] = anchor(model["name"])  # it may be a folder


def anchor_source(source: str, folder: Path) -> str:
    """Return a source with an absolute path, unless it is a name."""
    is_own = source in TABLES and (folder / source).exists()  # a likely name for a user's folder
    if not source or (source in BUILT_IN and not is_own) or source.startswith(DATASET):
        return source
    try:
        return _absolute(source, folder)
    except (OSError, RuntimeError, ValueError) as error:  # too long, ~nobody, or a NUL in it
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise InputError(f"{source[:200]!r} cannot be a path: {cause}.") from None


def _absolute(source: str, folder: Path) -> str:
    if source.startswith(HUB):
        local = folder / Path(source.removeprefix(HUB)).expanduser()
        return f"{HUB}{local.resolve()}" if local.is_dir() else source
    path = folder / Path(source).expanduser()
    if not path.exists():
        if source.lower() in BUILT_IN:
            return source.lower()
        path = folder / Path(source.replace("\\", "/")).expanduser()
    return str(path.resolve())
