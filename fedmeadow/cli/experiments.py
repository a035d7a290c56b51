"""The commands that help to choose a method or a start."""

from pathlib import Path
from typing import Annotated

import typer

from fedmeadow import api
from fedmeadow.cli.progress import live_progress
from fedmeadow.cli.results import format_diagnosis, format_ranking, format_study
from fedmeadow.cli.shared import (
    Address,
    Engine,
    EngineChoice,
    Federation,
    File,
    Insecure,
    Overrides,
    SuperLink,
    Workers,
    split_list,
)
from fedmeadow.cli.terminal import show_lines
from fedmeadow.common.config.file import parse_overrides

commands = typer.Typer()

Results = Annotated[Path | None, typer.Option(help="The folder to write. Default: runs/TIME.")]


@commands.command()
def diagnose(
    file: File = None,
    overrides: Overrides = None,
    out: Results = None,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
    superlink: SuperLink = None,
    federation: Federation = None,
    address: Address = None,
    insecure: Insecure = False,
) -> None:
    """Find what hurts a federation, and recommend a method."""
    with live_progress() as report:
        diagnosis = api.diagnose(
            file,
            parse_overrides(overrides or []),
            out=out,
            engine=engine.value,
            workers=workers,
            superlink=superlink,
            federation=federation,
            address=address,
            insecure=insecure,
            report=report,
        )
    show_lines(format_diagnosis(diagnosis))


@commands.command()
def methods() -> None:
    """List the methods, and the pairs that cannot be combined."""
    from fedmeadow.strategies.registry import method_table

    show_lines(method_table())


@commands.command()
def rank(
    candidates: Annotated[
        str, typer.Option(metavar="A,B,...", help="timm:NAME, torchvision:NAME, files or runs.")
    ],
    file: File = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of each probe.")] = 10,
    overrides: Overrides = None,
    out: Results = None,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
) -> None:
    """Rank pre-trained starts by their share of misaligned filters."""
    with live_progress() as report:
        rows = api.rank(
            file,
            parse_overrides(overrides or []),
            candidates=split_list(candidates),
            rounds=rounds,
            out=out,
            engine=engine.value,
            workers=workers,
            report=report,
        )
    show_lines(format_ranking(rows))


@commands.command()
def study(
    draws: Annotated[int, typer.Option(min=1, help="Random draws of each setting.")] = 10,
    overrides: Overrides = None,
    out: Results = None,
) -> None:
    """Show on a two-layer CNN why label skew hurts misaligned filters."""
    with live_progress() as report:
        rows = api.study(parse_overrides(overrides or []), draws=draws, out=out, report=report)
    show_lines(format_study(rows))
