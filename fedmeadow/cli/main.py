"""The commands. Progress goes to stderr and results to stdout."""

import io
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeadow import __version__, api
from fedmeadow.cli import cache, deployment, experiments, federation, inference, scores
from fedmeadow.cli.endings import GuardedGroup
from fedmeadow.cli.progress import live_progress
from fedmeadow.cli.results import format_comparison, format_summary
from fedmeadow.cli.shared import (
    Address,
    Engine,
    EngineChoice,
    Federation,
    File,
    Insecure,
    Out,
    Overrides,
    RayAddress,
    Resume,
    SuperLink,
    Workers,
)
from fedmeadow.cli.terminal import show, show_lines
from fedmeadow.common.config.file import parse_overrides, parse_variations
from fedmeadow.server.events import Event

app = typer.Typer(
    cls=GuardedGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
app.add_typer(experiments.commands)
app.add_typer(inference.commands)
app.add_typer(scores.commands)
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


@app.command()
def run(
    file: File = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
    ray_address: RayAddress = None,
    superlink: SuperLink = None,
) -> None:
    """Train one experiment, in simulation or on a SuperLink."""
    with live_progress() as report:
        summary = api.run(
            file,
            parse_overrides(overrides or []),
            out=out,
            resume=resume,
            superlink=superlink,
            engine=engine.value,
            workers=workers,
            ray_address=ray_address,
            report=report,
        )
    show_lines(format_summary(summary))


@app.command()
def compare(
    methods: Annotated[str, typer.Option(metavar="A,B,...", help="As in fedavg,fedloge+ccvr.")],
    file: File = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, from the experiment's seed.")] = 1,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=a,b", help="Run each of these values.")
    ] = None,
    score: Annotated[
        str | None, typer.Option(help="Rank by this, such as auroc. Default: what fits the data.")
    ] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder; runs in it are reused. Default: runs/TIME.")
    ] = None,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
    ray_address: RayAddress = None,
    superlink: SuperLink = None,
    federation: Federation = None,
    address: Address = None,
    insecure: Insecure = False,
) -> None:
    """Run several methods and seeds on identical partitions, and tabulate them."""
    failures: list[Event] = []  # of this command; the table also counts those of earlier ones
    verdict: dict[str, Any] = {}
    with live_progress() as progress:

        def report(event: Event) -> None:
            if event.get("failure"):
                failures.append(event)
            verdict.update(event.get("verdict", {}))
            progress(event)

        table = api.compare(
            file,
            parse_overrides(overrides or []),
            methods=[method for method in methods.split(",") if method.strip()],
            seeds=seeds,
            vary=parse_variations(vary or []),
            score=score,
            out=out,
            engine=engine.value,
            workers=workers,
            ray_address=ray_address,
            superlink=superlink,
            federation=federation,
            address=address,
            insecure=insecure,
            report=report,
        )
    show_lines(format_comparison(table, verdict))
    if failures:
        raise typer.Exit(1)


def _interrupt(_number: int, _frame: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a second one must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # results hold names, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Last, so that a model factory beside the user is found but shadows nothing.
    with suppress(OSError):  # the working folder may have been deleted
        sys.path.append(str(Path.cwd()))
    app(prog_name="fedmeadow")
