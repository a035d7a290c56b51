"""What the commands share: their common options."""

from pathlib import Path
from typing import Annotated

import typer

from fedmeadow.experiments.runner import Engine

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
RayAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Use this Ray cluster instead of a new one.")
]
SuperLink = Annotated[
    str | None,
    typer.Option(metavar="CONNECTION", help="Submit to this SuperLink of your Flower config."),
]
Federation = Annotated[Path | None, typer.Option(help="The folder of credentials.")]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Listen here for real sites.")
]
Insecure = Annotated[bool, typer.Option("--insecure", help="No TLS and no authentication.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. Default: runs/TIME.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Factory = Annotated[
    str | None,
    typer.Option(
        help="package.module:factory, if the model is your own. "
        "A site lists all the code that it allows, with commas."
    ),
]


def split_list(text: str) -> list[str]:
    """Return the items of an option that is written as A,B,C."""
    return [item.strip() for item in text.split(",") if item.strip()]
