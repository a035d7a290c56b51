"""Checkpoints by elapsed time, for rounds that take less time than storing them would."""

import threading
import time
from copy import deepcopy
from weakref import WeakSet

from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.run_folder import RunFolder

SECONDS_APART = 5.0
_writers: WeakSet["CheckpointWriter"] = WeakSet()


class CheckpointWriter:
    """Writes a run's checkpoint if the last one is `seconds` old, and else holds it until `flush`.

    A resume repeats the rounds since the one on disk, and they give what they gave before.
    """

    def __init__(self, folder: RunFolder, seconds: float) -> None:
        self._folder = folder
        self._seconds = seconds
        self._due = time.monotonic()
        self._held: Checkpoint | None = None
        self._lock = threading.RLock()
        _writers.add(self)

    def offer(self, checkpoint: Checkpoint) -> None:
        """Take the latest checkpoint. The metrics of its rounds must have been appended."""
        with self._lock:
            if time.monotonic() >= self._due:
                self._held = checkpoint
                self.flush()
            else:
                self._held = _snapshot(checkpoint)

    def flush(self) -> None:
        """Write the checkpoint that is held, if there is one."""
        with self._lock:
            if self._held is None:
                return
            self._folder.metrics.sync()
            self._held.save(self._folder.checkpoint)
            self._held = None
            self._due = time.monotonic() + self._seconds


def _snapshot(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy that the next round cannot change. The model is read-only already."""
    copies = {
        "methods": deepcopy(checkpoint.methods),
        "ledger": checkpoint.ledger and checkpoint.ledger.snapshot(),
    }
    return checkpoint.model_copy(update=copies)


def flush_checkpoints() -> None:
    """Write what this process holds, from any thread, since it is about to be ended."""
    for writer in list(_writers):
        writer.flush()
