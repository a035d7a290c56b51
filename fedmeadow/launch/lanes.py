"""Runs side by side. Each lane is a process with a share of this machine's cores and cards.

A lane reads jobs from standard input, and writes their events to standard output. It ends when
its input closes, so it never outlives the command.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import SimpleQueue
from typing import NoReturn

from pydantic import BaseModel

from fedmeadow.common.config.settings import Train
from fedmeadow.common.errors import RunError
from fedmeadow.launch.engines import Launch, launcher
from fedmeadow.launch.environment import CARDS_VARIABLE, KEEP_MEMORY, visible_cards
from fedmeadow.launch.resources import WORKERS_PER_GPU
from fedmeadow.server.events import Event, Report, ending, raise_failure
from fedmeadow.server.job import Job
from fedmeadow.server.store.checkpoint_writer import flush_checkpoints


class Share(BaseModel, frozen=True):
    """What one lane may use. Without `cards` it sees what the command sees."""

    engine: str
    workers: int | None
    cards: list[str] = []


def share_out(
    jobs: int, engine: str, workers: int | None, cores: int, cards: Sequence[str]
) -> list[Share]:
    """Divide the machine among `jobs` lanes. `cores` counts the workers for which it has threads.

    A lane with room for one worker trains in its own process, which spares it a Ray.
    """
    shares = []
    for number in range(jobs):
        fitting = cores // jobs
        its_cards = list(cards[number % len(cards) :: jobs]) if cards else []
        if its_cards:
            lanes_a_card = -(-jobs // len(cards))
            its_cards = its_cards if lanes_a_card == 1 else its_cards[:1]
            fitting = min(fitting, len(its_cards) * WORKERS_PER_GPU // lanes_a_card)
        if engine == "inline" or (workers is None and fitting <= 1):
            shares.append(Share(engine="inline", workers=None, cards=its_cards))
        else:
            shares.append(Share(engine=engine, workers=workers or fitting, cards=its_cards))
    return shares


@contextmanager
def lanes(
    jobs: int, engine: str, workers: int | None, train: Train, report: Report
) -> Iterator[list[Launch]]:
    """Yield `jobs` functions that each run a job to its end, and that may be called at once.

    Each event has its run's folder as "run". `report` is called by one thread at a time.
    """
    import joblib

    turn = threading.Lock()

    def report_in_turn(event: Event) -> None:
        with turn:
            report(event)

    cores = joblib.cpu_count() // train.threads
    with ExitStack() as stack:
        shares = share_out(jobs, engine, workers, cores, _cards(train.device))
        opened = [stack.enter_context(closing(_Lane(share, report_in_turn))) for share in shares]
        yield [lane.run for lane in opened]


def _cards(device: str) -> list[str]:
    """Return the cards to deal out, as CUDA's variable names them. A named card is not dealt."""
    import torch

    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    return visible_cards(count)


class _Lane:
    """A lane as the command sees it. Its process starts with its first job, and after a crash."""

    def __init__(self, share: Share, report: Report) -> None:
        self._share = share
        self._report = report
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._changing = threading.Lock()

    def run(self, job: Job) -> None:
        """Run the job to its end, or raise CancelledError if the lane is closed first."""
        process = self._living_process()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError, ValueError):  # the end of its events says that it has gone
            process.stdin.write(job.model_dump_json().encode() + b"\n")
            process.stdin.flush()
        for event in map(json.loads, process.stdout):
            if event["event"] == "end":
                raise_failure(event)
                return
            self._report(event | {"run": str(job.out)})
        status = process.wait()
        if self._is_closed:
            raise CancelledError
        raise RunError(f"The run's process stopped with status {status}. It may lack memory.")

    def close(self) -> None:
        """End the process. A run that it is at can be resumed."""
        with self._changing:
            self._is_closed = True
            if self._process and self._process.stdin:
                with suppress(BrokenPipeError):
                    self._process.stdin.close()
                self._process.wait()

    def _living_process(self) -> subprocess.Popen[bytes]:
        with self._changing:
            if self._is_closed:
                raise CancelledError
            if not self._process or self._process.poll() is not None:
                environment = KEEP_MEMORY | dict(os.environ)
                environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
                if self._share.cards:
                    environment[CARDS_VARIABLE] = ",".join(self._share.cards)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, self._share.model_dump_json()],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the command, which then closes it
                )
            return self._process


def _serve(share: Share) -> None:
    """Be a lane: run each job that arrives."""
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a user's code prints is no event
    jobs = SimpleQueue[bytes]()
    orders = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    threading.Thread(target=_take_orders, args=(orders, jobs), daemon=True).start()

    def report(event: Event) -> None:
        try:
            events.write(json.dumps(event) + "\n")
        except BrokenPipeError:
            _exit()

    with launcher(share.engine, share.workers, None, report) as launch:
        while True:
            try:
                launch(Job.model_validate_json(jobs.get()))
            except Exception as error:
                report(ending(error))
            else:
                report({"event": "end"})


def _take_orders(orders: Iterable[bytes], jobs: SimpleQueue[bytes]) -> None:
    for line in orders:
        jobs.put(line)
    _exit()


def _exit() -> NoReturn:
    """End at once, with the last round stored. A Ray that this lane has started ends too."""
    with suppress(Exception):  # a full disk must not keep the lane alive
        flush_checkpoints()
    os._exit(0)


if __name__ == "__main__":
    _serve(Share.model_validate_json(sys.argv[1]))
