"""status.json: what a run is doing. It is written anew every few seconds while its server lives."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import PARTIAL, Format, read_header
from fedmeadow.server.events import Event, Report
from fedmeadow.server.store.run_folder import RunFolder

BEAT_SECONDS = 2.0
_FORMAT = Format("status file", 1)


class SiteState(BaseModel, frozen=True):
    """What the server knows of a real site at this moment, for whoever watches the run."""

    state: Literal["idle", "working", "loading", "absent", "not joined"]
    task: str | None = None  # that the server awaits
    awaited_since: float | None = None  # like `last_reply`, in seconds since 1970
    last_reply: float | None = None
    reason: str | None = None  # why it is absent or was refused


# The board's thread calls it, so it must copy whatever it iterates over.
SiteStates = Callable[[], dict[str, SiteState]]
Watch = Callable[[SiteStates], None]


class Status(BaseModel, frozen=True):
    """The content of status.json."""

    format: int = _FORMAT.version
    updated: float = 0.0  # like `phase_since`, in seconds since 1970
    method: str
    phase: Literal["gathering", "training", "finishing"] = "gathering"
    phase_since: float  # or since the last round ended
    round: int = 0  # the last one that was completed
    rounds: int
    round_seconds: float | None = None  # lately
    sites_wanted: int | None = None
    sites: dict[str, SiteState] = {}


def read_status(path: Path) -> Status | None:
    """Return the stored status, or None if the file is missing or damaged. No run needs it."""
    try:
        stored = json.loads(path.read_bytes())
        _FORMAT.check_version(path, stored["format"])
        return Status.model_validate(stored)
    except InputError:
        raise
    except (LookupError, OSError, RecursionError, TypeError, ValidationError, ValueError):
        return None


def _stored_round(folder: RunFolder) -> int:
    with suppress(LookupError, OSError, SafetensorError, TypeError, ValueError):
        return int(read_header(folder.checkpoint)["round"])
    return 0  # the run itself names a damaged checkpoint


class StatusBoard:
    """The board follows a run's events, and keeps status.json up to date.

    A thread of its own writes the file, so that a slow server is still seen to live.
    """

    def __init__(self, path: Path, experiment: Experiment, report: Report) -> None:
        self._path = path
        self._report = report
        self._status = Status(
            method=experiment.method,
            phase_since=time.time(),
            round=_stored_round(RunFolder(path.parent)),
            rounds=experiment.rounds,
            sites_wanted=experiment.partition.clients,
        )
        self._recent: deque[float] = deque(maxlen=10)
        self._sites: SiteStates = dict

    def report(self, event: Event) -> None:
        """Take note of an event, and pass it on."""
        if event["event"] == "start":
            self._recent.clear()  # the trials of `auto` start several runs
            self._status = self._status.model_copy(update={"rounds": event["rounds"]})
            self._advance(event["done"], method=event["method"])
        elif event["event"] == "round":
            self._recent.append(time.time() - self._status.phase_since)
            self._advance(event["round"], round_seconds=fmean(self._recent))
        self._report(event)

    def watch(self, sites: SiteStates) -> None:
        """Ask `sites` for the real sites' states whenever the file is written."""
        self._sites = sites

    @contextmanager
    def beating(self) -> Iterator[Self]:
        """Write the file every few seconds while the context lasts, and once at its end."""
        over = threading.Event()

        def beat() -> None:
            while not over.wait(BEAT_SECONDS):
                self._write()

        self._write()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            over.set()
            thread.join()
            self._write()

    def _advance(self, done: int, **more: object) -> None:
        phase = "training" if done < self._status.rounds else "finishing"
        changes = {"round": done, "phase": phase, "phase_since": time.time(), **more}
        self._status = self._status.model_copy(update=changes)

    def _write(self) -> None:
        now = self._status.model_copy(update={"updated": time.time(), "sites": self._sites()})
        scratch = self._path.with_name(f".{self._path.name}{PARTIAL}")
        with suppress(OSError):  # no run depends on this file, so it needs no sync either
            scratch.write_text(now.model_dump_json(), encoding="utf-8")
            scratch.replace(self._path)
