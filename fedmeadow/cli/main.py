"""The commands. Progress goes to stderr and results to stdout."""

import io
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedmeadow import __version__
from fedmeadow.cli import cache, cohort, deployment, experiments, federation, inference
from fedmeadow.cli.endings import GuardedGroup
from fedmeadow.cli.terminal import show

app = typer.Typer(
    cls=GuardedGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
app.add_typer(experiments.commands)
app.add_typer(cohort.commands)
app.add_typer(inference.commands)
app.add_typer(deployment.commands)
app.add_typer(federation.commands, name="federation")
app.add_typer(cache.commands, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"fedmeadow {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Federated learning on Flower for clients that are not alike."""


def _interrupt(_number: int, _frame: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a second one must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    """Run the command that the process was started with."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # results hold names, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Last, so that a model factory beside the user is found but shadows nothing.
    with suppress(OSError):  # the working folder may have been deleted
        sys.path.append(str(Path.cwd()))
    app(prog_name="fedmeadow")
