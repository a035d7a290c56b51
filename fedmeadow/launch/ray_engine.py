"""Runs Flower's simulation on Ray in a child process, and sees to it that nothing outlives it.

The child leads a session of its own. It reads its resources and its jobs from standard input, and
writes events to a pipe. When either side's pipe closes, the other side ends the whole session.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fedmeadow.common.errors import InputError, RunError, WorkerLostError
from fedmeadow.launch.environment import simulation_environment
from fedmeadow.launch.processes import kill_session
from fedmeadow.launch.resources import Resources
from fedmeadow.server.events import Event, Report, raise_failure
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.summary.summary_file import Status, record_stop

# Ray puts Unix sockets some 70 characters deep in its folder, and their paths may have about 104.
_LONGEST_TEMP = 16
_MOST_RESTARTS = 2  # in a row, without a round between them
_HERE = ("127.", "localhost:")


class Setup(BaseModel, frozen=True):
    scratch: Path
    events_fd: int


@dataclass
class _Child:
    threads: int  # which its environment has fixed
    send: Callable[[BaseModel], None]
    submit: Callable[[Job, Report], None]
    resources: Resources | None = None  # once it has been told to start Ray


class RayEngine:
    """The simulation stays up from one job to the next, unless one fails or needs other workers."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._child: _Child | None = None

    def warm_up(self) -> None:
        """The child loads its libraries while this process loads its own, and checks the input."""
        if os.name == "posix" and not self._child:
            self._child = self._stack.enter_context(_simulation(threads=1, elsewhere=False))

    def start(self, resources: Resources) -> _Child:
        """It does not wait for Ray."""
        if os.name != "posix":
            raise InputError("The Ray engine needs Linux, macOS or WSL. Use --engine inline.")
        child = self._child
        if child and child.resources == resources:
            return child
        if not child or child.resources or child.threads != resources.threads or resources.cluster:
            self.close()
            elsewhere = bool(resources.cluster) and not resources.cluster.startswith(_HERE)
            child = self._stack.enter_context(_simulation(resources.threads, elsewhere))
        child.send(resources)
        self._child = child
        child.resources = resources
        return child

    def run(self, job: Job, resources: Resources, report: Report) -> None:
        """Flower cannot replace a dead worker, so the simulation restarts from its checkpoint."""
        restarts = 0

        def watch(event: Event) -> None:
            nonlocal restarts
            restarts = 0 if event["event"] == "round" else restarts
            report(event)

        while True:
            try:
                return self._attempt(job, resources, watch)
            except WorkerLostError:
                restarts = restarts + 1
                if restarts > _MOST_RESTARTS:
                    raise
                text = "A worker died. Starting again after the last round."
                report({"event": "note", "text": text})
                if job.folder.config.exists():
                    job = plan_job(None, {}, job.out, resume=True)

    def close(self) -> None:
        self._child = None
        self._stack.close()

    def _attempt(self, job: Job, resources: Resources, report: Report) -> None:
        try:
            self.start(resources).submit(job, report)
        except BaseException as error:
            self.close()
            if isinstance(error, KeyboardInterrupt):
                _record(job, "interrupted")
            elif isinstance(error, RunError):
                _record(job, "failed", str(error))
            raise


@contextmanager
def _simulation(threads: int, elsewhere: bool) -> Iterator[_Child]:
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
    with ExitStack() as stack:
        temp = tempfile.TemporaryDirectory(prefix="fm", dir=parent, ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(temp))
        log = scratch / "engine.log"
        (reading, writing) = os.pipe()
        events = stack.enter_context(os.fdopen(reading))
        output = stack.enter_context(log.open("wb"))
        with os.fdopen(writing):
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedmeadow.launch.ray_child"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                env=simulation_environment(scratch, threads, elsewhere),
                start_new_session=True,
                bufsize=0,
            )
            stack.enter_context(child)
            stack.callback(kill_session, child.pid)

        def send(order: BaseModel) -> None:
            assert child.stdin is not None
            with suppress(BrokenPipeError):  # its events say why it has gone
                child.stdin.write(order.model_dump_json().encode() + b"\n")

        def submit(job: Job, report: Report) -> None:
            send(job)
            for event in map(json.loads, events):
                if event["event"] == "end":
                    return raise_failure(event)
                report(event)
            kill_session(child.pid)
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise RunError(f"The simulation stopped with status {child.wait()}.\n{tail}".strip())

        send(Setup(scratch=scratch, events_fd=writing))
        yield _Child(threads, send, submit)


def _record(job: Job, status: Status, error: str | None = None) -> None:
    if job.folder.config.exists():
        with job.folder.locked():
            record_stop(job, status, error)
