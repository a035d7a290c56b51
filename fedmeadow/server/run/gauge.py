"""The time that passes in a run, and the memory that its processes hold."""

import threading
import time
from contextlib import AbstractContextManager, suppress
from itertools import count
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.05
_SAMPLES_A_SEARCH = 40  # finding the workers reads every process of the machine


class Gauge(AbstractContextManager["Gauge"]):
    """Samples the resident memory of this process and of those below it, such as Ray's workers.

    The system's own peak would not do: it covers the process's whole life, with any earlier runs.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._since = time.perf_counter()
        self._peak = 0
        self._of_children = 0
        self._over = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def __call__(self) -> tuple[float, int]:
        """Return the seconds since the last call, and the most that one process has held."""
        now = time.perf_counter()
        seconds = now - self._since
        peak = max(self._peak, self._of_children, _resident(self._process))
        self._since = now
        self._peak = 0
        return seconds, peak

    def _watch(self) -> None:
        children: list[psutil.Process] = []
        for sample in count():
            if sample % _SAMPLES_A_SEARCH == 0:
                with suppress(psutil.Error):
                    children = self._process.children(recursive=True)
            self._of_children = max(map(_resident, children), default=0)
            self._peak = max(self._peak, self._of_children, _resident(self._process))
            if self._over.wait(_SAMPLE_SECONDS):
                return


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:  # it has ended
        return 0
