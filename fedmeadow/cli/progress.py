"""Progress on stderr: a live bar on a terminal, plain lines anywhere else."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from statistics import fmean
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fedmeadow.cli.results import Json, format_summary
from fedmeadow.cli.terminal import say, shares_output, show_lines
from fedmeadow.common.config.file import parse_overrides
from fedmeadow.common.notices import Severity
from fedmeadow.server.events import Event, Report, describe

Result = TypeVar("Result")


def run_with_progress(function: Callable[..., Json], arguments: Mapping[str, Any]) -> None:
    """Carry out one run, and print its result. Each caveat is printed once.

    The result must have them. So they come early only if it goes where the progress goes.
    """
    notes: list[Event] = []
    is_early = shares_output()
    try:
        summary = call_with_progress(function, arguments, notes, says_caveats=is_early)
    except BaseException:
        if not is_early:
            for caveat in filter(_is_caveat, notes):
                say(f"Caveat: {caveat['text']}")
        raise
    shown = [note["text"] for note in notes if is_early and _is_caveat(note)]
    show_lines(format_summary(summary, shown))


def call_with_progress(
    function: Callable[..., Result],
    arguments: Mapping[str, Any],
    notes: list[Event] | None = None,
    says_caveats: bool = True,
) -> Result:
    """Call a function of the API that trains, and show its progress.

    Args:
        function: It takes an experiment's file and overrides, and then keywords.
        arguments: A command's `file` and `overrides` as they were typed, and those keywords.
        notes: Collects the events that are notes.
        says_caveats: Whether the notes that are caveats are shown too.
    """
    keywords = dict(arguments)
    file = keywords.pop("file")
    overrides = parse_overrides(keywords.pop("overrides") or [])
    with live_progress(notes, says_caveats) as report:
        return function(file, overrides, report=report, **keywords)


@contextmanager
def live_progress(notes: list[Event] | None = None, says_caveats: bool = True) -> Iterator[Report]:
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
    late_scores: list[str] = []  # real sites score a round as they train the next
    said = set[str]()  # the runs of a comparison all say the same of their data

    def show_round(event: Event) -> None:
        recent.append(event["seconds"])
        left = event["rounds"] - event["round"]
        remaining = f"{timedelta(seconds=round(left * fmean(recent)))} left"
        bar.update(task, description=remaining if left else "finishing", completed=event["round"])
        pieces = [describe(event), *late_scores]
        late_scores.clear()
        if left and not console.is_terminal:
            pieces.append(remaining)
        say("  ".join(pieces))

    def show_note(event: Event) -> None:
        subject: str = event.get("source") or event["text"]  # a seed changes an account but little
        if event.keys() & {"severity", "source"} and subject in said:
            return
        said.add(subject)
        if notes is not None:
            notes.append(event)
        if "source" in event:
            for line in (*event["text"].splitlines(), ""):
                say(line)
        elif not _is_caveat(event):
            say(event["text"])
        elif says_caveats:
            say(f"Caveat: {event['text']}")

    def report(event: Event) -> None:
        match event["event"]:
            case kind if kind != "note" and "run" in event:  # several runs go on side by side
                bar.update(task, description="training")
            case "round":
                show_round(event)
            case "scored":
                late_scores.append(f"(after {describe(event)})")
            case "note":
                show_note(event)
            case "start":
                recent.clear()
                total = event["rounds"] + 1
                bar.update(task, description="training", total=total, completed=event["done"])
                say(describe(event))
            case _:
                say(describe(event))

    with bar if console.is_terminal else nullcontext():
        yield report


def _is_caveat(event: Event) -> bool:
    return event.get("severity") == Severity.CAVEAT
