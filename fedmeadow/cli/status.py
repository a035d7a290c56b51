"""A run's status, as it is printed."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from fedmeadow.common.text import escape_controls, some

_STATES = {
    "running": "is running",
    "frozen": "is frozen: its server exists, but gives no sign of life",
    "dead": "is dead: its server has gone without ending it. Go on with --resume",
    "completed": "has completed",
    "failed": "has failed",
    "interrupted": "was interrupted",
}


def format_status(status: Mapping[str, Any]) -> str:
    """Return what `api.status` found, in sentences and a line for each site."""
    lines = [f"The run of {status['method']} {_STATES[status['state']]}."]
    if status["error"]:
        lines.append(f"Error: {status['error']}")
    lines.append(_progress(status))
    if status["state"] in ("frozen", "dead") and status["updated"]:
        lines.append(f"Its last sign of life was at {_moment(status['updated'])}.")
    if status["waiting_for"]:
        lines.append(f"Waiting for {some(status['waiting_for'], 20)}.")
    if status["sites"] and status["state"] != "running":
        lines.append("The sites, as the server last saw them:")
    width = max((len(site["name"]) for site in status["sites"]), default=0)
    lines += (f"  {site['name']:{width}}  {_site(site)}" for site in status["sites"])
    return "\n".join(map(escape_controls, lines))


def _progress(status: Mapping[str, Any]) -> str:
    done = f"{status['round']} of {status['rounds']} rounds are done"
    if status["state"] != "running":
        return f"{done}."
    lasted = f"for {_span(status['seconds_in_phase'])} now"
    if status["phase"] == "gathering":
        here = sum(site["state"] in ("idle", "working") for site in status["sites"])
        wanted = f" {here} of {status['sites_wanted']} sites are here." if status["sites"] else ""
        return f"Gathering the clients, {lasted}.{wanted}"
    if status["phase"] == "finishing":
        return f"{done}. Finishing, {lasted}."
    left = "" if status["seconds_left"] is None else f" About {_span(status['seconds_left'])} left."
    return f"In round {status['round'] + 1} of {status['rounds']}, {lasted}.{left}"


def _site(site: Mapping[str, Any]) -> str:
    state = site["state"] + (f" on {site['task']}" if site["state"] == "working" else "")
    if site["awaited_seconds"] is not None:
        state += f", awaited for {_span(site['awaited_seconds'])}"
    if site["reason"]:
        state += f" ({site['reason']})"
    reply = f"last reply {_moment(site['last_reply'])}" if site["last_reply"] else "no reply yet"
    return f"{state}; {reply}"


def _span(seconds: int) -> str:
    return str(timedelta(seconds=seconds))


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
