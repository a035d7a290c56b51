"""The commands that score a model for a study, and write it up."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedmeadow import api
from fedmeadow.cli.inference import Client, Run, Width
from fedmeadow.cli.progress import live_progress
from fedmeadow.cli.results import format_evaluation, format_leaving_out
from fedmeadow.cli.shared import Engine, EngineChoice, Factory, File, Overrides, Workers, split_list
from fedmeadow.cli.terminal import say, show, show_lines
from fedmeadow.common.config.file import parse_overrides

commands = typer.Typer()


@commands.command()
def evaluate(
    run: Run,
    source: Annotated[str, typer.Argument(help="Labelled data, as for data.source.")],
    client: Client = None,
    width: Width = None,
    factory: Factory = None,
    site: Annotated[str | None, typer.Option(help="Score only this site of the source.")] = None,
    split: Annotated[str, typer.Option(help="all, or only the source's own test split.")] = "all",
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write this.")] = None,
) -> None:
    """Score a model on new labelled data, with 95 % intervals."""
    result = api.evaluate(
        run,
        source,
        parse_overrides(overrides or []),
        client=client,
        width=width,
        factory=factory,
        site=site,
        split=split,
        report_to=report,
    )
    for note in result["notes"]:
        say(note)
    show_lines(json.dumps(result) if as_json else format_evaluation(result))


@commands.command("leave-out")
def leave_out(
    file: File = None,
    sites: Annotated[str, typer.Option(metavar="A,B,...", help="Only these. Default: each.")] = "",
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder; runs in it are reused. Default: runs/TIME.")
    ] = None,
    engine: EngineChoice = Engine.RAY,
    workers: Workers = None,
) -> None:
    """Train without each site in turn, and test on it. In simulation."""
    with live_progress() as report:
        results = api.leave_out(
            file,
            parse_overrides(overrides or []),
            sites=split_list(sites),
            out=out,
            engine=engine.value,
            workers=workers,
            report=report,
        )
    show_lines(format_leaving_out(results))


@commands.command()
def publish(
    run: Annotated[Path, typer.Argument(help="A completed run's folder.")],
    to: Annotated[Path, typer.Option(help="A new or empty folder.")],
    external: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.json", help="From `evaluate --json`.")
    ] = None,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="Number the sites.")] = False,
) -> None:
    """Write a model card, tables as CSV, Markdown and LaTeX, and figures as SVG."""
    for file in api.publish(run, to, external=external or (), anonymous=anonymous):
        show(str(file))
