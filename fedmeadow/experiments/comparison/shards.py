"""How several commands on one folder divide a comparison's runs, and keep off each other's."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import check_writable, write_text
from fedmeadow.experiments.comparison.rows import Run
from fedmeadow.strategies.experiment import training_settings

_FAILURE_FORMAT = 1


@dataclass(frozen=True)
class Shard:
    """The `number`th of `count` parts of a comparison, counted from 1."""

    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the shard that I/N names. 0/N is N/N, so that an array may count from 0 or 1."""
        match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", str(text).strip())
        number, count = map(int, match.groups()) if match else (0, 0)
        if not count or number > count:
            raise InputError(f"--shard takes I/N with I at most N, as in 2/8, but got '{text}'.")
        return cls(number or count, count)

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def share(self, runs: Iterable[Run]) -> list[Run]:
        """Return this shard's part of the runs. Neighbours and families stay together."""
        everyone = families(runs)
        share: list[Run] = []
        for place, family in enumerate(everyone):
            if place * self.count // len(everyone) == self.number - 1:
                share += family
        return share


def families(runs: Iterable[Run]) -> list[list[Run]]:
    """Group the runs that differ only after their rounds, of which the first trains for all."""
    by_training: dict[str, list[Run]] = {}
    for run in runs:
        trains = run.experiment.rounds > 0
        training = repr(training_settings(run.experiment)) if trains else str(run.out)
        by_training.setdefault(training, []).append(run)
    return list(by_training.values())


@dataclass(frozen=True)
class Failure:
    """Why a run failed when it was last tried, and in which shard."""

    error: str
    shard: str


class Claims:
    """The locks on a comparison's runs and on its table, and the record of the runs that failed.

    A lock ends with its process, so a killed command leaves none. Nobody waits for one lock while
    holding another, so commands cannot deadlock.
    """

    def __init__(self, out: Path) -> None:
        self._out = out
        self._folder = out / ".claims"

    @contextmanager
    def on_run(self, run: Run, wait: bool) -> Iterator[bool]:
        """Hold a run's lock. Without `wait`, yield False at once if someone else has it."""
        check_writable(self._folder)
        lock = FileLock(self._path(run, ".lock"))
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    @contextmanager
    def on_table(self) -> Iterator[None]:
        """Hold the lock on the files that sum up the comparison."""
        check_writable(self._folder)
        with FileLock(self._folder / "table.lock"):
            yield

    def failure(self, run: Run) -> Failure | None:
        """Return the run's failure, if it has one on record. A run without is simply tried."""
        try:
            stored = json.loads(self._path(run, ".json").read_bytes())
            return Failure(stored["error"], stored["shard"])
        except (FileNotFoundError, LookupError, TypeError, ValueError):
            return None

    def record(self, run: Run, failure: Failure) -> None:
        """Let other commands know that the run has ended, although it has no result."""
        stored = {"format": _FAILURE_FORMAT, "error": failure.error, "shard": failure.shard}
        write_text(self._path(run, ".json"), json.dumps(stored))

    def forget_failure(self, run: Run) -> None:
        """Let other commands know that the run is tried again."""
        self._path(run, ".json").unlink(missing_ok=True)

    def _path(self, run: Run, suffix: str) -> Path:
        name = run.out.relative_to(self._out).as_posix()
        return self._folder / (hashlib.sha256(name.encode()).hexdigest()[:16] + suffix)
