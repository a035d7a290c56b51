"""`fedmeadow status`: what a run's folder says of it, from outside the run."""

import time
from typing import Any

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.server.store.status_file import BEAT_SECONDS, SiteState, Status, read_status

_MISSED_BEATS = 3


def run_status(folder: RunFolder) -> dict[str, Any]:
    """Return what `fedmeadow status --json` prints: the run's state, progress and sites."""
    state, status = _observe(folder)
    summary = None if state in ("running", "frozen") else folder.read_summary()
    status = status or _without_status_file(folder, summary)
    done = summary.rounds if summary else status.round
    now = time.time()
    if summary:
        state = summary.status
    sites = [_site(name, site, state, now) for name, site in sorted(status.sites.items())]
    seconds_left = None
    if state == "running" and status.phase == "training" and status.round_seconds:
        current = max(status.round_seconds - (now - status.phase_since), 0)
        seconds_left = round(current + (status.rounds - done - 1) * status.round_seconds)
    return {
        "format": 1,
        "state": state,
        "phase": None if state == "completed" else status.phase,
        "method": summary.method if summary else status.method,
        "round": done,
        "rounds": status.rounds,
        "seconds_in_phase": round(now - status.phase_since) if state == "running" else None,
        "seconds_left": seconds_left,
        "updated": status.updated or None,
        "error": summary.error if summary else None,
        "sites_wanted": status.sites_wanted,
        "sites": sites,
        "waiting_for": [site["name"] for site in sites if site["awaited_seconds"] is not None],
    }


def _observe(folder: RunFolder) -> tuple[str, Status | None]:
    """Return whether the server is "running", "frozen" or "dead", and its status file.

    A lock may not reach across machines, and their clocks differ. So in doubt, this watches whether
    the file is written again.
    """
    first = read_status(folder.status)
    held = folder.is_locked()
    if first is None:  # a release that wrote none
        return ("running" if held else "dead"), None
    patience = _MISSED_BEATS * BEAT_SECONDS
    if held and abs(time.time() - first.updated) < patience:
        return "running", first
    if not held and folder.summary.exists():
        return "dead", first
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
        now = read_status(folder.status)
        if now and now.updated != first.updated:
            return "running", now
    return ("frozen" if held else "dead"), first


def _without_status_file(folder: RunFolder, summary: Summary | None) -> Status:
    """Return the status that the run's other files imply."""
    if not folder.config.is_file():
        raise InputError(f"{folder.path} holds no run.")
    tables = read_tables(folder.config, {})
    rounds = tables.get("rounds")
    method = tables.get("method")
    if not (isinstance(rounds, int) and isinstance(method, str)):
        raise InputError(f"{folder.config} is not a run's: it lacks `rounds` or `method`.")
    done = max((line["round"] for line in folder.metrics.read(rounds, None)), default=0)
    phase: Any = "training" if (summary.rounds if summary else done) < rounds else "finishing"
    since = max(
        file.stat().st_mtime for file in (folder.config, folder.metrics.path) if file.exists()
    )
    return Status(method=method, phase=phase, phase_since=since, round=done, rounds=rounds)


def _site(name: str, site: SiteState, state: str, now: float) -> dict[str, Any]:
    since = site.awaited_since if state == "running" else None
    return {
        "name": name,
        **site.model_dump(exclude={"awaited_since"}),
        "awaited_seconds": None if since is None else max(round(now - since), 0),
    }
