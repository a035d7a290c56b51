"""Ending every process that a simulation started, and no other."""

import os
import time
from contextlib import suppress

import psutil


def kill_session(session: int) -> None:
    """Kill all of a session but the caller. Ray's processes stay in it even when orphaned."""
    deadline = time.monotonic() + 10
    while (members := _members(session)) and time.monotonic() < deadline:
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
