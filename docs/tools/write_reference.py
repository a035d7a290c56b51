"""Writes the reference pages on keys, commands and methods from the code.

The pages are committed, so that they can be read without the built manual. Each keeps its text
down to the marker, and so does pyproject.toml, which declares every key for `flwr run`.
`make reference` runs this file, and a test fails while one of them is out of date.
"""

import inspect
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command

from fedmeadow.cli.main import app
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS
from fedmeadow.server.run_config import UNSET
from fedmeadow.strategies.registry import METHODS, make_part, method_names, method_table

REFERENCE = Path(__file__).resolve().parents[1] / "reference"
MARKER = "<!-- `make reference` writes the rest of this page from the code. -->\n"
PYPROJECT = REFERENCE.parents[1] / "pyproject.toml"
PYPROJECT_MARKER = "# `make reference` writes the rest of this file: each key of an experiment.\n"

_KEY_HEADINGS = ("Key", "Default", "Values", "Meaning")
_OPTION_HEADINGS = ("Argument or option", "Default", "Meaning")
_FEWEST_SHARERS = 3  # an option that so many commands have is described only once
_SHARED_ANCHOR = "shared-arguments-and-options"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {
    "boolean": "`true`, `false`",
    "integer": "integer",
    "number": "number",
    "string": "text",
    "array": "list",
    "object": "table",
}


def current_pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    generated = {"keys.md": _keys(), "commands.md": _commands(), "methods.md": _methods()}
    pages = {}
    for name, sections in generated.items():
        page = REFERENCE / name
        written = page.read_text(encoding="utf-8").partition(MARKER)[0]
        pages[page] = written + MARKER + "\n" + "\n\n".join(sections) + "\n"
    written = PYPROJECT.read_text(encoding="utf-8").partition(PYPROJECT_MARKER)[0]
    declared = "".join(f'{key} = "{UNSET}"\n' for key in _dotted_keys())
    return pages | {PYPROJECT: written + PYPROJECT_MARKER + declared}


def _dotted_keys() -> list[str]:
    experiment = Experiment()
    tables: dict[str, BaseModel] = {"": experiment}
    tables |= {f"{name}.": table for name, table in experiment if isinstance(table, BaseModel)}
    tables |= {f"{name}.": make_part(name, {}).options for name in METHODS}
    return [prefix + key for prefix, table in tables.items() for key in _fields(table)]


def _fields(table: BaseModel) -> dict[str, FieldInfo]:
    """Return the fields of a table by key, without the tables inside it."""
    fields = {}
    for name, field in type(table).model_fields.items():
        is_table = isinstance(getattr(table, name), BaseModel)
        if not (is_table or (isinstance(table, Experiment) and name == "options")):
            fields[field.alias or name] = field
    return fields


def _keys() -> list[str]:
    experiment = Experiment()
    sections = ["## The top level", _table(_KEY_HEADINGS, _key_rows(experiment, ""))]
    for name, table in experiment:
        if isinstance(table, BaseModel):
            sections.append(f"## `[{name}]`")
            sections.append(_table(_KEY_HEADINGS, _key_rows(table, f"{name}.")))
    method_rows = []
    for name in method_names():
        method_rows += _key_rows(make_part(name, {}).options, f"{name}.")
    return [
        *sections,
        "## The methods' tables",
        "[Methods](methods.md) has the equations. The table of a method that is not in use is "
        "checked and then ignored, so one file can serve a whole comparison.",
        _table(_KEY_HEADINGS, method_rows),
    ]


def _key_rows(table: BaseModel, prefix: str) -> list[list[str]]:
    schema = table.model_json_schema()
    defaults = table.model_dump(mode="json")
    rows = []
    for key, field in _fields(table).items():
        default = json.dumps(defaults[key])
        allowed = schema["properties"][key]
        is_evident = allowed.get("type") in ("boolean", "string") and "enum" not in allowed
        values = "" if is_evident else _values(allowed)
        rows.append([f"`{prefix}{key}`", f"`{default}`", values, field.description or ""])
    return rows


def _values(schema: Mapping[str, Any]) -> str:
    """Say in a few words which values a key's JSON schema allows."""
    if "anyOf" in schema:
        return ", ".join(map(_values, schema["anyOf"]))
    if "const" in schema:
        return f"`{json.dumps(schema['const'])}`"
    if "enum" in schema:
        return ", ".join(f"`{json.dumps(value)}`" for value in schema["enum"])
    bounds = [f"{sign} {schema[bound]:,.10g}" for bound, sign in _BOUNDS.items() if bound in schema]
    if "enum" in schema.get("items", {}):
        return f"list of {_values(schema['items'])}"
    return ", ".join(bounds) or _TYPES[schema["type"]]


def _commands() -> list[str]:
    commands = dict(sorted(_leaves(get_command(app), "fedmeadow")))
    options = {name: _option_rows(command) for name, command in commands.items()}
    uses = Counter(row for rows in options.values() for row in rows)
    shared = sorted(row for row, count in uses.items() if count >= _FEWEST_SHARERS)
    sections = ["## Shared arguments and options", _table(_OPTION_HEADINGS, shared)]
    for name, command in commands.items():
        usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))])
        sections += [f"## {name}", f"```text\n{usage}\n```", inspect.cleandoc(command.help or "")]
        borrowed = [_without_value(row[0]) for row in options[name] if row in shared]
        if borrowed:
            sections[-1] += f" It takes the [shared](#{_SHARED_ANCHOR}) {', '.join(borrowed)}."
        particular = [row for row in options[name] if row not in shared]
        if particular:
            sections.append(_table(_OPTION_HEADINGS, particular))
    return sections


def _leaves(command: click.Command, name: str) -> Iterable[tuple[str, click.Command]]:
    """Yield each command below a group, with the words that call it."""
    if not isinstance(command, click.Group):
        yield name, command
        return
    for word, inner in command.commands.items():
        yield from _leaves(inner, f"{name} {word}")


def _option_rows(command: click.Command) -> list[tuple[str, str, str]]:
    """Return how each argument and option is written, its default and its meaning."""
    rows = []
    for option in command.params:
        placeholder = option.make_metavar(click.Context(command))
        written = placeholder.replace("|", ",").removesuffix(" RANGE")
        if isinstance(option, click.Option):
            written = option.opts[0] if option.is_flag else f"{option.opts[0]} {written}"
        rows.append((f"`{written}`", _default(option), getattr(option, "help", None) or ""))
    return rows


def _without_value(written: str) -> str:
    return f"`{written.strip('`').split()[0]}`"


def _default(option: click.Parameter) -> str:
    if option.required:
        return "Required"
    if not isinstance(option, click.Option) or option.is_flag or not option.show_default:
        return ""
    if isinstance(option.show_default, str):
        return option.show_default
    return "" if option.default in (None, "") else f"`{option.default}`"


def _methods() -> list[str]:
    declarations = {f"`{name}`": make_part(name, {}).declares for name in method_names()}
    rows = []
    for task in TASKS:
        able = [name for name, declared in declarations.items() if task in declared.tasks]
        unable = [name for name in declarations if name not in able]
        listed = f"All but {', '.join(unable)}" if task == DEFAULT_TASK else ", ".join(able)
        rows.append([f'`data.task = "{task}"`', listed])
    for unit in ("example", "client"):
        names = [name for name, declared in declarations.items() if unit in declared.private_under]
        rows.append([f'A privacy budget with `privacy.unit = "{unit}"`', ", ".join(names)])
    return [
        method_table(),
        "## Tasks and privacy budgets",
        _table(("With", "The methods that run"), rows),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_line(headings), "|---" * len(headings) + "|"]
    return "\n".join(lines + [_line(row) for row in rows])


def _line(cells: Sequence[str]) -> str:
    escaped = [" ".join(cell.split()).replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text, encoding="utf-8")
