"""Progress on stderr: a live bar on a terminal, plain lines anywhere else."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from statistics import fmean
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fedmeadow.cli.terminal import say
from fedmeadow.common.config.file import parse_overrides
from fedmeadow.server.events import Event, Report, describe

Result = TypeVar("Result")


def call_with_progress(
    function: Callable[..., Result], arguments: Mapping[str, Any], notes: list[Event] | None = None
) -> Result:
    """Call a function of the API that trains, and show its progress.

    Args:
        function: It takes an experiment's file and overrides, and then keywords.
        arguments: A command's `file` and `overrides` as they were typed, and those keywords.
        notes: Collects the events that are notes.
    """
    keywords = dict(arguments)
    file = keywords.pop("file")
    overrides = parse_overrides(keywords.pop("overrides") or [])
    with live_progress(notes) as report:
        return function(file, overrides, report=report, **keywords)


@contextmanager
def live_progress(notes: list[Event] | None = None) -> Iterator[Report]:
    """Yield a function that shows each event, and adds those that are notes to `notes`."""
    # While the bar is up, Rich moves what is said above it. Names in that must stay text.
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
    )
    task = bar.add_task("preparing the data and the workers", total=None)
    recent: deque[float] = deque(maxlen=10)

    def report(event: Event) -> None:
        line = describe(event)
        if event["event"] == "start":
            recent.clear()
            bar.update(
                task, description="training", total=event["rounds"] + 1, completed=event["done"]
            )
        elif event["event"] == "round":
            recent.append(event["seconds"])
            left = event["rounds"] - event["round"]
            remaining = f"{timedelta(seconds=round(left * fmean(recent)))} left"
            bar.update(
                task, description=remaining if left else "finishing", completed=event["round"]
            )
            if left and not console.is_terminal:
                line += f"  {remaining}"
        elif event["event"] == "note" and notes is not None:
            notes.append(event)
        say(line)

    with bar if console.is_terminal else nullcontext():
        yield report
