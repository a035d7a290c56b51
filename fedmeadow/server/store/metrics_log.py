"""metrics.jsonl. No model depends on it, so a damaged line costs that line and nothing more."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fedmeadow.common.storage import checksum_of, write_bytes, write_text
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.text import some

Line = dict[str, Any]


class _Readable(BaseModel, strict=True, allow_inf_nan=False, extra="allow"):
    """What a report reads of a line. Its other keys are the task's scores, and lists and tables."""

    __pydantic_extra__: dict[str, float | list[Any] | dict[str, Any] | None]
    round: int
    seconds: float
    failed: int
    failures: dict[str, str]
    train_loss: float | None
    bytes_up: int
    bytes_down: int


def scalars(task: str) -> list[str]:
    """Return the keys of the numbers that a line can have, as they are plotted and exported."""
    presenter = presenter_of(task)
    selectable = [key for key, score in presenter.scores.items() if score.selectable]
    validated = [f"validation_{key}" for key in dict.fromkeys([*presenter.running, *selectable])]
    scores = [*presenter.running, *validated, f"personal_{presenter.basic.key}"]
    return ["train_loss", "seconds", "bytes_up", "bytes_down", *scores]


def line_checksum(line: Mapping[str, Any]) -> int:
    """Return a line's checksum. It leaves the time out, so that equal runs store the same."""
    return checksum_of({key: value for key, value in line.items() if key != "seconds"})


def describe_lost(lines: Sequence[Line], rounds: int) -> list[str]:
    """Return a caveat that names the rounds without a line, or an empty list."""
    lost = sorted(set(range(1, rounds + 1)) - {line["round"] for line in lines})
    text = f"metrics.jsonl is damaged, and the curves lack the rounds {some(map(str, lost))}."
    return [text] if lost else []


@dataclass(frozen=True)
class MetricsLog:
    """A run's metrics.jsonl, which has one line of JSON for each round."""

    path: Path

    def append(self, line: Mapping[str, Any]) -> None:
        """Add a line to the end of the file."""
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def sync(self) -> None:
        """Wait until all lines are on disk."""
        with self.path.open("rb+") as file:
            os.fsync(file.fileno())

    def amend(self, checksums: list[int], scores: Mapping[str, Any]) -> None:
        """Add to the last line the scores that came with the next round's replies."""
        lines = self.read(len(checksums), checksums)
        if lines and lines[-1]["round"] == len(checksums):
            lines[-1] |= scores
            checksums[-1] = line_checksum(lines[-1])
            self._write(lines)

    def rewind(self, rounds: int, checksums: Sequence[int] | None) -> list[Line]:
        """Keep only the whole lines of the first `rounds`, and return them.

        A round's line is written before its checkpoint, so a kill can leave too many. A file that
        has lost a line is first copied to metrics.damaged.
        """
        lines = self.read(rounds, checksums)
        if len(lines) < min(rounds, len(self._stored())):
            write_bytes(self.path.with_suffix(".damaged"), self.path.read_bytes())
        self._write(lines)
        return lines

    def read(self, rounds: int, checksums: Sequence[int] | None) -> list[Line]:
        """Return the whole lines of the first `rounds`. A run of format 1 has no `checksums`."""
        found: dict[int, Line] = {}
        for stored in self._stored():
            try:
                line = json.loads(stored)
                number = _Readable.model_validate(line).round
            except (RecursionError, ValidationError, ValueError):
                continue
            if not 0 < number <= rounds:
                continue
            forms = [line]
            if number == rounds:
                # A kill can also fall between a line's amendment and the next checkpoint.
                forms.append(_without_scores(line))
            for form in forms:
                if checksums is None or checksums[number - 1] == line_checksum(form):
                    found.setdefault(number, form)
        return [found[number] for number in sorted(found)]

    def _stored(self) -> list[bytes]:
        return self.path.read_bytes().splitlines() if self.path.exists() else []

    def _write(self, lines: Sequence[Line]) -> None:
        write_text(self.path, "".join(json.dumps(line) + "\n" for line in lines))


def _without_scores(line: Line) -> Line:
    """Return a line as it was before `amend`. The scores are its only fractions of other names."""
    return {
        key: value
        for key, value in line.items()
        if key in _Readable.model_fields
        or not (isinstance(value, float) or key in ("unscored", "partial"))
    }
