"""Runs Flower's simulation on Ray in a child process, and sees to it that nothing outlives it.

The child leads a session of its own. It reads its order from standard input and writes events to
a pipe. When either side's pipe closes, the other side ends the whole session.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import BaseModel

from fedmeadow.common.errors import InputError, RunError, WorkerLostError
from fedmeadow.launch.environment import offline_environment
from fedmeadow.launch.processes import kill_session
from fedmeadow.launch.resources import Resources
from fedmeadow.server.events import Event, Report, raise_failure
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.summary import Status, record_stop

# Ray puts Unix sockets some 70 characters deep in its folder, and their paths may have about 104.
_LONGEST_TEMP = 16
_MOST_RESTARTS = 2  # in a row, without a round between them


class Order(BaseModel, frozen=True):
    job: Job
    resources: Resources
    scratch: Path
    events_fd: int


def run_on_ray(job: Job, resources: Resources, report: Report) -> None:
    """Flower cannot replace a dead worker, so the simulation restarts from its checkpoint."""
    if os.name != "posix":
        raise InputError("The Ray engine needs Linux, macOS or WSL. Use --engine inline.")
    restarts = 0

    def watch(event: Event) -> None:
        nonlocal restarts
        restarts = 0 if event["event"] == "round" else restarts
        report(event)

    while True:
        try:
            return _simulate(job, resources, watch)
        except WorkerLostError:
            if (restarts := restarts + 1) > _MOST_RESTARTS:
                raise
            report({"event": "note", "text": "A worker died. Starting again after the last round."})
            if job.folder.config.exists():
                job = plan_job(None, {}, job.out, resume=True)


def _simulate(job: Job, resources: Resources, report: Report) -> None:
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fm", dir=parent, ignore_cleanup_errors=True) as temp:
        try:
            _supervise(job, resources, Path(temp), report)
        except KeyboardInterrupt:
            _record(job, "interrupted")
            raise
        except RunError as error:
            _record(job, "failed", str(error))
            raise


def _supervise(job: Job, resources: Resources, scratch: Path, report: Report) -> None:
    log = scratch / "engine.log"
    environment = offline_environment(scratch) | {
        "OMP_NUM_THREADS": str(job.experiment.train.threads),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }
    reading, writing = os.pipe()
    order = Order(job=job, resources=resources, scratch=scratch, events_fd=writing)
    with (
        log.open("wb") as output,
        os.fdopen(reading) as events,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "fedmeadow.launch.ray_child"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            env=environment,
            start_new_session=True,
            bufsize=0,
        ) as child,
    ):
        try:
            os.close(writing)
            assert child.stdin is not None
            child.stdin.write(order.model_dump_json().encode() + b"\n")
            for event in map(json.loads, events):
                if event["event"] == "end":
                    return raise_failure(event)
                report(event)
        finally:
            kill_session(child.pid)
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
    raise RunError(f"The simulation stopped with status {child.returncode}.\n{tail}".strip())


def _record(job: Job, status: Status, error: str | None = None) -> None:
    if job.folder.config.exists():
        with job.folder.locked():
            record_stop(job, status, error)
