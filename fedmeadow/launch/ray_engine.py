"""Runs Flower's simulation on Ray in a child process, and sees to it that nothing outlives it.

The child leads a session of its own. It reads its resources and its jobs from standard input, and
writes events to a pipe. When either side's pipe closes, the other side ends the whole session.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import BaseModel

from fedmeadow.common.errors import InputError, RunError, WorkerLostError
from fedmeadow.common.tasks.summary import Status
from fedmeadow.launch.environment import simulation_environment
from fedmeadow.launch.resources import Resources
from fedmeadow.server.events import Event, Report, raise_failure
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.summary.summary_file import record_stop

# Ray puts Unix sockets some 70 characters deep in its folder, and their paths may have about 104.
_LONGEST_TEMP = 16
_MOST_RESTARTS = 2  # in a row, without a round between them
_SECONDS_TO_STOP = 30


class Setup(BaseModel, frozen=True):
    """The first line that the child reads: its private folder, and its pipe for events."""

    scratch: Path
    events_fd: int


@dataclass
class _Child:
    """The process that hosts the simulation, as its parent sees it."""

    process: subprocess.Popen[bytes]
    events: Iterable[str]
    log: Path
    threads: int  # which its environment has fixed
    resources: Resources | None = None  # once it has been told to start Ray

    def send(self, order: BaseModel) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # its events say why it has gone
            self.process.stdin.write(order.model_dump_json().encode() + b"\n")

    def stop(self) -> None:
        """Close its orders, on which it stores its last round and exits."""
        assert self.process.stdin is not None
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_STOP)

    def submit(self, job: Job, report: Report) -> None:
        """Run the job to its end, and report its events."""
        self.send(job)
        for event in map(json.loads, self.events):
            if event["event"] == "end":
                raise_failure(event)
                return
            report(event)
        kill_session(self.process.pid)
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        raise RunError(f"The simulation stopped with status {self.process.wait()}.\n{tail}".strip())


class RayEngine:
    """The simulation stays up from one job to the next, unless one fails or needs other workers."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._child: _Child | None = None

    def warm_up(self) -> None:
        """Start the child, which loads its libraries while this process checks the input."""
        if os.name == "posix" and not self._child:
            self._child = self._stack.enter_context(_simulation(threads=1))

    def start(self, resources: Resources) -> _Child:
        """Return a child that has been told to start Ray with these resources, without waiting."""
        if os.name != "posix":
            raise InputError("The Ray engine needs Linux, macOS or WSL. Use --engine inline.")
        child = self._child
        if child and child.resources == resources:
            return child
        is_unused = child and not child.resources and child.threads == resources.threads
        if not child or not is_unused or resources.cluster:
            self.close()
            child = self._stack.enter_context(_simulation(resources.threads))
        child.send(resources)
        self._child = child
        child.resources = resources
        return child

    def run(self, job: Job, resources: Resources, report: Report) -> None:
        """Run a job to its end.

        Flower cannot replace a dead worker, so the simulation then restarts from its checkpoint.
        """
        restarts = 0

        def watch(event: Event) -> None:
            nonlocal restarts
            if event["event"] == "round":
                restarts = 0
            report(event)

        while True:
            try:
                return self._attempt(job, resources, watch)
            except WorkerLostError:
                restarts += 1
                if restarts > _MOST_RESTARTS:
                    raise
                text = "A worker died. Starting again after the last round."
                report({"event": "note", "text": text})
                if job.folder.config.exists():
                    job = plan_job(None, {}, job.out, resume=True)

    def close(self) -> None:
        """End the child and every process that it started."""
        self._child = None
        self._stack.close()

    def _attempt(self, job: Job, resources: Resources, report: Report) -> None:
        try:
            self.start(resources).submit(job, report)
        except BaseException as error:
            with closing(self):
                if self._child:
                    self._child.stop()
            if isinstance(error, KeyboardInterrupt):
                _record(job, "interrupted")
            elif isinstance(error, RunError):
                _record(job, "failed", str(error))
            raise


@contextmanager
def _simulation(threads: int) -> Iterator[_Child]:
    """Start the child, and on leaving end its session and remove its private folder."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
    with ExitStack() as stack:
        temp = tempfile.TemporaryDirectory(prefix="fm", dir=parent, ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(temp))
        log = scratch / "engine.log"
        reading, writing = os.pipe()
        events = stack.enter_context(os.fdopen(reading))
        output = stack.enter_context(log.open("wb"))
        with os.fdopen(writing):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedmeadow.launch.ray_child"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                env=simulation_environment(scratch, threads),
                start_new_session=True,
                bufsize=0,
            )
            stack.enter_context(process)
            stack.callback(kill_session, process.pid)
        child = _Child(process, events, log, threads)
        child.send(Setup(scratch=scratch, events_fd=writing))
        yield child


def _record(job: Job, status: Status, error: str | None = None) -> None:
    """Store how a run stopped, which its killed server could not."""
    if job.folder.config.exists():
        with job.folder.locked():
            record_stop(job, status, error)


def kill_session(session: int) -> None:
    """Kill all of a session but the caller. Ray's processes stay in it even when orphaned."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        members = _members(session)
        if not members:
            return
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _members(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            ours = process.pid != os.getpid() and os.getsid(process.pid) == session
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members
