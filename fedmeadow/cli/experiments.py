"""The commands that train. Each hands its arguments to the API function of its name."""

from pathlib import Path
from typing import Annotated

import typer

from fedmeadow import api
from fedmeadow.cli import results
from fedmeadow.cli.progress import call_with_progress, live_progress, run_with_progress
from fedmeadow.cli.shared import (
    Address,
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
    split_list,
)
from fedmeadow.cli.terminal import show_lines
from fedmeadow.common.config.file import parse_overrides, parse_variations
from fedmeadow.server.events import Event

commands = typer.Typer()

Results = Annotated[Path | None, typer.Option(help="The folder to write. Default: runs/TIME.")]
Runs = Annotated[
    Path | None, typer.Option(help="The folder; runs in it are reused. Default: runs/TIME.")
]


@commands.command()
def run(
    context: typer.Context,
    file: File = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    engine: EngineChoice = "ray",
    workers: Workers = None,
    ray_address: RayAddress = None,
    superlink: SuperLink = None,
) -> None:
    """Train one experiment, in simulation or on a SuperLink."""
    run_with_progress(api.run, context.params)


@commands.command()
def compare(
    context: typer.Context,
    methods: Annotated[
        str, typer.Option(metavar="A,B,...", help="The methods, as in fedavg,fedloge+ccvr.")
    ],
    file: File = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, from the experiment's seed.")] = 1,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=a,b", help="Run each of these values.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=a,b", help="Choose each method's best on validation data."),
    ] = None,
    tune_seeds: Annotated[int, typer.Option(min=1, help="The seeds of each trial.")] = 1,
    score: Annotated[
        str | None, typer.Option(help="Rank by this, such as auroc. Default: what fits the data.")
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(metavar="SCORE", help="Add the rounds and bytes to reach it, as in 0.8."),
    ] = None,
    columns: Annotated[
        str, typer.Option(metavar="A,B,...", help="The table's, as in accuracy,few,seconds.")
    ] = "",
    overrides: Overrides = None,
    out: Runs = None,
    jobs: Annotated[int, typer.Option(min=1, help="The runs that go on at a time.")] = 1,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only this part, as in a Slurm array.")
    ] = None,
    engine: EngineChoice = "ray",
    workers: Workers = None,
    ray_address: RayAddress = None,
    superlink: SuperLink = None,
    federation: Federation = None,
    address: Address = None,
    insecure: Insecure = False,
) -> None:
    """Run several methods and seeds on identical partitions, and tabulate them."""
    parsed = {
        "methods": split_list(methods),
        "vary": parse_variations(vary or []),
        "tune": parse_variations(tune or []),
        "columns": split_list(columns),
    }
    notes: list[Event] = []
    table = call_with_progress(api.compare, context.params | parsed, notes)
    if table:  # a shard may leave it to another
        show_lines(results.format_comparison(table, notes[-1]["verdict"]))
    # The table also counts the failures of earlier commands, which are not this one's.
    if any(note.get("failure") for note in notes):
        raise typer.Exit(1)


@commands.command()
def diagnose(
    context: typer.Context,
    file: File = None,
    overrides: Overrides = None,
    out: Results = None,
    engine: EngineChoice = "ray",
    workers: Workers = None,
    superlink: SuperLink = None,
    federation: Federation = None,
    address: Address = None,
    insecure: Insecure = False,
) -> None:
    """Find what hurts a federation, and recommend a method."""
    show_lines(results.format_diagnosis(call_with_progress(api.diagnose, context.params)))


@commands.command()
def methods() -> None:
    """List the methods, and the pairs that cannot be combined."""
    from fedmeadow.strategies.registry import method_table

    show_lines(method_table())


@commands.command("leave-out")
def leave_out(
    context: typer.Context,
    file: File = None,
    sites: Annotated[
        str, typer.Option(metavar="A,B,...", help="Leave out only these. Default: each.")
    ] = "",
    overrides: Overrides = None,
    out: Runs = None,
    engine: EngineChoice = "ray",
    workers: Workers = None,
) -> None:
    """Train without each site in turn, and test on it. In simulation."""
    by_site = call_with_progress(api.leave_out, context.params | {"sites": split_list(sites)})
    show_lines(results.format_leaving_out(by_site))


@commands.command()
def rank(
    context: typer.Context,
    candidates: Annotated[
        str, typer.Option(metavar="A,B,...", help="timm:NAME, torchvision:NAME, files or runs.")
    ],
    file: File = None,
    rounds: Annotated[int, typer.Option(min=1, help="The rounds of each short run.")] = 10,
    overrides: Overrides = None,
    out: Runs = None,
    engine: EngineChoice = "ray",
    workers: Workers = None,
) -> None:
    """Rank pre-trained starts by their share of misaligned filters."""
    rows = call_with_progress(api.rank, context.params | {"candidates": split_list(candidates)})
    show_lines(results.format_ranking(rows))


@commands.command()
def study(
    draws: Annotated[int, typer.Option(min=1, help="Random draws of each setting.")] = 10,
    overrides: Overrides = None,
    out: Results = None,
) -> None:
    """Show on a two-layer CNN why label skew hurts misaligned filters."""
    with live_progress() as report:
        rows = api.study(parse_overrides(overrides or []), draws=draws, out=out, report=report)
    show_lines(results.format_study(rows))
