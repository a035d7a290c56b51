"""The files of a run. Each is replaced whole, so a kill at any moment leaves a run that resumes."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.analysis.record import Record
from fedmeadow.analysis.run_report import run_report
from fedmeadow.common.config import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.models.weights_file import MODEL_FILE
from fedmeadow.common.storage import Format, check_empty, write_text

SUMMARY_FORMAT = Format("summary", 1)
_DETAILS_FORMAT = Format("details", 1)
_LOCK = ".lock"
_LOCK_WAIT_SECONDS = 5  # a killed run's last processes take a moment to go


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def details(self) -> Path:
        return self.path / "details.json"

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE

    @property
    def model(self) -> Path:
        return self.path / MODEL_FILE

    def variant(self, spec: ModelSpec) -> Path:
        family = spec.architecture.replace(":", ".")
        return self.path / "models" / f"{family}-{spec.width!r}.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint" / "state.safetensors"

    @property
    def clients(self) -> Path:
        return self.path / "clients"

    def check_unused(self) -> None:
        if self.config.exists():
            raise InputError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose "
                "another folder."
            )
        check_empty(self.path, "A run", ignored=(_LOCK,))

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK, timeout=_LOCK_WAIT_SECONDS)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is running in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def write_config(self, experiment: Experiment) -> None:
        write_text(self.config, tomli_w.dumps(experiment.to_tables()))

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def amend_metrics(self, scores: Mapping[str, Any]) -> None:
        """Add to the last line the scores that came with the next round's replies."""
        *lines, last = self.metrics.read_text(encoding="utf-8").splitlines()
        write_text(self.metrics, "\n".join([*lines, json.dumps(json.loads(last) | scores), ""]))

    def rewind_metrics(self, rounds: int) -> None:
        """A round's line is written before its checkpoint, so a kill can leave one too many."""
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        write_text(self.metrics, "".join(text.splitlines(keepends=True)[:rounds]))

    def write_details(self, details: Mapping[str, Any]) -> None:
        write_text(self.details, json.dumps({"format": _DETAILS_FORMAT.version, **details}))

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Last, since it says that the run has ended."""
        write_text(self.report, run_report(self.record(summary)))
        write_text(self.summary, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def rewrite_report(self) -> Path:
        if not (summary := self.config.is_file() and self.read_summary()):
            raise InputError(
                f"{self.path} holds no run that has ended. For a comparison, run `compare` again."
            )
        write_text(self.report, run_report(self.record(summary)))
        return self.report

    def record(self, summary: dict[str, Any]) -> Record:
        details = None
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        try:
            rounds = list(map(json.loads, text.splitlines()[: summary["rounds"]]))
            if summary["status"] == "completed" and self.details.exists():
                details = json.loads(self.details.read_bytes())
                _DETAILS_FORMAT.check_version(self.details, details.get("format"))
        except json.JSONDecodeError:
            raise InputError(f"{self.metrics} or {self.details} is damaged.") from None
        return Record(summary, details, rounds, self.config.read_text(encoding="utf-8"))

    def read_summary(self) -> dict[str, Any] | None:
        """None while the run is going, and after it was killed."""
        try:
            summary: dict[str, Any] = json.loads(self.summary.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise InputError(f"{self.summary} is damaged. Delete it and resume the run.") from None
        SUMMARY_FORMAT.check_version(self.summary, summary.get("format"))
        return summary

    def completed_summary(self) -> dict[str, Any] | None:
        summary = self.read_summary()
        return summary if summary and summary["status"] == "completed" else None
