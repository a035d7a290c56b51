"""The commands. Progress goes to stderr and results to stdout."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedmeadow import __version__, api
from fedmeadow.cli.progress import live_progress
from fedmeadow.cli.results import format_adaptation, format_comparison, format_summary
from fedmeadow.common.config_file import parse_overrides, parse_variations
from fedmeadow.common.errors import InputError, RunError, explain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Engine(StrEnum):
    RAY = "ray"
    INLINE = "inline"


File = Annotated[
    Path | None,
    typer.Argument(metavar="[FILE.toml]", help="The experiment. Every key has a default."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one key, as in train.lr=0.01."),
]
EngineChoice = Annotated[Engine, typer.Option(help="Flower's simulation on Ray, or this process.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Ray workers. Default: what the cores and GPUs allow.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fedmeadow {__version__}")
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
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/TIME.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
) -> None:
    """Train one experiment in simulation."""
    with _exit_status(), live_progress() as report:
        summary = api.run(
            file,
            parse_overrides(overrides or []),
            out=out,
            resume=resume,
            engine=engine.value,
            workers=workers,
            report=report,
        )
    print(format_summary(summary))


@app.command()
def compare(
    methods: Annotated[str, typer.Option(metavar="A,B,...", help="As in fedavg,fedloge+ccvr.")],
    file: File = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, from the experiment's seed.")] = 1,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=a,b", help="Run each of these values.")
    ] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder; runs in it are reused. Default: runs/TIME.")
    ] = None,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
) -> None:
    """Run several methods and seeds on identical partitions, and tabulate them."""
    with _exit_status(), live_progress() as report:
        table = api.compare(
            file,
            parse_overrides(overrides or []),
            methods=[method for method in methods.split(",") if method.strip()],
            seeds=seeds,
            vary=parse_variations(vary or []),
            out=out,
            engine=engine.value,
            workers=workers,
            report=report,
        )
    print(format_comparison(table))
    if any(line["failed"] for line in table):
        raise typer.Exit(1)


@app.command()
def adapt(
    model: Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")],
    data: Annotated[str, typer.Argument(help="This site's images, as for data.source.")],
    to: Annotated[Path, typer.Option(help="The personal model file to write.")],
    overrides: Overrides = None,
    factory: Annotated[
        str | None, typer.Option(help="package.module:factory, if the model is your own.")
    ] = None,
) -> None:
    """Fit a released model to the data of a client that joins after training."""
    with _exit_status():
        settings = parse_overrides(overrides or [])
        result = api.adapt(model, data, to=to, overrides=settings, factory=factory)
    for note in result["notes"]:
        print(note, file=sys.stderr)
    print(format_adaptation(result, to))


@contextmanager
def _exit_status() -> Iterator[None]:
    """1 the run failed, 2 bad input, 130 interrupted."""
    try:
        yield
    except KeyboardInterrupt:
        print(
            "Interrupted. Completed rounds are saved. To go on, name the same --out "
            "(for `run`, with --resume).",
            file=sys.stderr,
        )
        raise typer.Exit(130) from None
    except (InputError, RunError, OSError, MemoryError) as error:
        print(f"Error: {explain(error)}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _interrupt(_number: int, _frame: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a second one must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    # Last, so that a model factory beside the user is found but shadows nothing.
    sys.path.append(str(Path.cwd()))
    app(prog_name="fedmeadow")
