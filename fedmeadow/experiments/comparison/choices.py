"""tuning.json: what the trials of each row chose, which later commands must know."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import Format, write_text

_FILE = "tuning.json"
_FORMAT = Format("record of tuning", 1)


class Trial(BaseModel, defer_build=True):
    """One combination of the tuned values, with its mean scores on validation data."""

    values: dict[str, Any]
    validation: float | None = None
    personal_validation: float | None = None
    failure: str | None = None


class Choice(BaseModel, defer_build=True):
    """What tuning found for one method at one setting.

    Attributes:
        score: The key of the score that decided.
        values: Those of the best trial, or none if every trial failed.
        edges: The keys whose best value is at an end of their grid, and which end that is.
        folder: The name of the folder with the runs that report on these values.
    """

    method: str
    varied: dict[str, Any]
    score: str
    values: dict[str, Any]
    edges: dict[str, str]
    trials: list[Trial] = Field(min_length=1)
    folder: str = ""


class Choices(BaseModel, defer_build=True):
    """The content of tuning.json.

    Attributes:
        rows: The latest choice for each row, by its label.
        superseded: The folders of choices that a later grid has replaced.
    """

    format: int = _FORMAT.version
    rows: dict[str, Choice] = {}
    superseded: list[str] = []

    @classmethod
    def read(cls, out: Path) -> Self:
        """Return what a comparison's folder has on record, which may be nothing."""
        file = out / _FILE
        try:
            stored = json.loads(file.read_bytes())
            _FORMAT.check_version(file, stored["format"])
            return cls.model_validate(stored)
        except FileNotFoundError:
            return cls()
        except InputError:
            raise
        except (LookupError, RecursionError, TypeError, ValueError):
            raise InputError(f"{file} is damaged. Delete it, and repeat the command.") from None

    def write_with(self, out: Path, newer: Mapping[str, Choice]) -> None:
        """Store these choices, with the `newer` ones in the place of those for the same rows."""
        rows = dict(sorted({**self.rows, **newer}.items()))
        ever = {*self.superseded, *(choice.folder for choice in self.rows.values())}
        superseded = sorted(ever - {"", *(choice.folder for choice in rows.values())})
        text = Choices(rows=rows, superseded=superseded).model_dump_json(indent=2)
        write_text(out / _FILE, text + "\n")
