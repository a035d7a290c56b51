"""The process that hosts Flower's simulation. `ray_engine` starts it."""

import json
import os
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

from fedmeadow.launch.environment import prepare_for_workers
from fedmeadow.launch.ray_engine import Setup, kill_session
from fedmeadow.launch.resources import Resources
from fedmeadow.server.events import Event, ending
from fedmeadow.server.job import Job
from fedmeadow.server.store.checkpoint_writer import flush_checkpoints


def main() -> None:
    """Read the setup and the resources from standard input, and then run each job that follows."""
    # Not sys.stdin, whose lock Python would wait for when it exits.
    orders = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    setup = Setup.model_validate_json(orders.readline())
    jobs = SimpleQueue[bytes]()
    os.set_inheritable(setup.events_fd, False)  # or Ray would hold the pipe open after a crash
    threading.Thread(target=_take_orders, args=(orders, jobs, setup), daemon=True).start()
    events = os.fdopen(setup.events_fd, "w", buffering=1)

    def report(event: Event) -> None:
        try:
            events.write(json.dumps(event) + "\n")
        except BrokenPipeError:
            _die(setup)

    prepare_for_workers()

    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp

    from fedmeadow.launch.ray_simulation import check_nodes_see, simulate
    from fedmeadow.server.run.course import execute

    resources = Resources.model_validate_json(jobs.get())
    supervised = ServerApp()

    @supervised.main()
    def run(grid: Grid, _context: Context) -> None:
        # It never returns, so that nobody waits for Ray's slow, orderly shutdown.
        while True:
            try:
                job = Job.model_validate_json(jobs.get())
                if resources.cluster:
                    check_nodes_see(job.out)
                execute(grid, job, report)
            except Exception as error:
                report(ending(error))
            else:
                report({"event": "end"})

    try:
        simulate(supervised, resources, setup.scratch)
    except Exception as error:
        report(ending(error.__cause__ if isinstance(error.__cause__, Exception) else error))


def _take_orders(orders: Iterable[bytes], jobs: SimpleQueue[bytes], setup: Setup) -> None:
    """Queue the parent's orders. Standard input closes when the parent goes, even by SIGKILL."""
    for line in orders:
        jobs.put(line)
    _die(setup)


def _die(setup: Setup) -> NoReturn:
    with suppress(Exception):  # a full disk must not keep the workers alive
        flush_checkpoints()
    kill_session(os.getpid())
    shutil.rmtree(setup.scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
