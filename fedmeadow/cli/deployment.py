"""The commands for separate machines."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedmeadow import api
from fedmeadow.cli.progress import run_with_progress
from fedmeadow.cli.results import format_status
from fedmeadow.cli.shared import (
    Address,
    Factory,
    Federation,
    File,
    Insecure,
    Out,
    Overrides,
    Resume,
)
from fedmeadow.cli.terminal import say, show, show_lines
from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.common.config.settings import flatten
from fedmeadow.deployment.reach import DEFAULT_ADDRESS

commands = typer.Typer()

Data = Annotated[str, typer.Option(help="This site's data, as for data.source.")]
OwnKeys = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="data.KEY=VALUE", help="How to read it: data.label-column=dx."),
]
OwnFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE.toml", help="This site's own keys of [data], such as its mapping."),
]
OwnDevice = Annotated[
    str | None,
    typer.Option(help="What to train on here, such as cuda:1.", show_default="the experiment's"),
]
Bundle = Annotated[Path | None, typer.Option(help="This site's folder of credentials.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="The server's address. Default: the bundle's."),
]
Name = Annotated[str | None, typer.Option(help="This site's name, with --insecure.")]
SuperLinkAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Connect to this SuperLink instead.")
]


@commands.command()
def partition(
    out: Annotated[Path, typer.Option(help="The folder for sites/NAME/ and experiment.toml.")],
    file: File = None,
    overrides: Overrides = None,
) -> None:
    """Write each simulated client's data to a site folder, for a rehearsal."""
    from fedmeadow.deployment.rehearsal import write_sites
    from fedmeadow.strategies.experiment import make_experiment

    experiment = make_experiment(read_tables(file, parse_overrides(overrides or [])))
    for name, size in write_sites(experiment, out).items():
        show(f"{out / 'sites' / name}: {size:,} training examples")


@commands.command()
def serve(
    context: typer.Context,
    file: File = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    federation: Federation = None,
    address: Address = DEFAULT_ADDRESS,
    insecure: Insecure = False,
) -> None:
    """Run an experiment with sites that `join` this process over gRPC."""
    run_with_progress(api.serve, context.params)


@commands.command()
def join(
    data: Data,
    bundle: Bundle = None,
    server: Server = None,
    superlink: SuperLinkAddress = None,
    state: Annotated[
        Path | None, typer.Option(help="The folder for private state and models.")
    ] = None,
    max_width: Annotated[float, typer.Option(help="The widest model to run here.")] = 1.0,
    device: OwnDevice = None,
    factory: Factory = None,
    methods: Annotated[
        str,
        typer.Option(
            metavar="A,B,...",
            help="Refuse any other method. The default, *, is all but virtual-images.",
            show_default=False,
        ),
    ] = "*",
    min_count: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Send no statistics of a class with fewer groups, even in a secure sum.",
            show_default="5, outside a secure sum",
        ),
    ] = None,
    require: Annotated[
        Literal["secure"] | None, typer.Option(help="Refuse an experiment without privacy.secure.")
    ] = None,
    min_sites: Annotated[
        int, typer.Option(min=2, help="Refuse a secure sum that may cover fewer sites.")
    ] = 2,
    max_epsilon: Annotated[
        float | None, typer.Option(help="Require differential privacy: this much for all runs.")
    ] = None,
    max_delta: Annotated[
        float, typer.Option(help="With --max-epsilon: the largest delta of a run.")
    ] = 1e-5,
    stay: Annotated[bool, typer.Option("--stay", help="Serve run after run.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the server.")] = 600,
    name: Name = None,
    insecure: Insecure = False,
    reading: OwnFile = None,
    overrides: OwnKeys = None,
) -> None:
    """Take part in a run with this site's own data."""
    from fedmeadow.client.site.settings import SiteSettings
    from fedmeadow.deployment import join as joining

    connection = joining.choose_connection(bundle, server, name, insecure, superlink)
    keys = _own_keys(reading, overrides)
    own_device = _take_device(keys, device)
    site = SiteSettings.of(
        {
            "name": connection.name,
            "data": data,
            "reading": json.dumps(keys, default=str),
            "device": own_device,
            "state": str(state or ""),
            "bundle": str(bundle.resolve()) if bundle else "",
            "factories": factory or "",
            "methods": methods,
            "require": require or "",
            "min-count": min_count or 0,
            "min-sites": min_sites,
            "max-width": max_width,
            "max-epsilon": max_epsilon,
            "max-delta": max_delta,
        }
    )
    assert site is not None
    if stay:
        joining.stay(connection, site, say)
    show(joining.results_in_words(joining.join(connection, site, wait, say)))


@commands.command()
def check(
    data: Data,
    experiment: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Try the data against this experiment.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="Try the data against this run's or this file's model.")
    ] = None,
    device: OwnDevice = None,
    factory: Factory = None,
    bundle: Bundle = None,
    server: Server = None,
    superlink: SuperLinkAddress = None,
    name: Name = None,
    insecure: Insecure = False,
    reading: OwnFile = None,
    overrides: OwnKeys = None,
) -> None:
    """Check a site's data and, given its bundle, its connection."""
    from fedmeadow.client.site.settings import SiteSettings
    from fedmeadow.deployment import join as joining
    from fedmeadow.deployment.trial import check_against

    link = None
    if bundle or server or superlink:
        server = None if superlink else server
        link = joining.choose_connection(bundle, server, name, insecure, superlink)
    keys = _own_keys(reading, overrides)
    own_device = _take_device(keys, device)
    is_trial = bool(experiment or model)
    declared = [] if is_trial else keys.pop("data.columns", [])  # they stand for an experiment's
    site = SiteSettings.of(
        {
            "name": link.name if link else name or "site",
            "data": data,
            "reading": json.dumps(keys, default=str),
            "device": own_device,
            "factories": factory or "",
        }
    )
    assert site is not None
    if is_trial:
        show_lines(check_against(site, experiment, model, say))
    else:
        show_lines(joining.check_data(site, say, declared))
    if link:
        for sentence in joining.check_link(link):
            show(sentence)


@commands.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for monitoring.")] = False,
) -> None:
    """Say what a live or ended run is doing, and whom it waits for."""
    found = api.status(folder)
    show_lines(json.dumps(found, indent=2) if as_json else format_status(found))


def _take_device(keys: dict[str, object], flag: str | None) -> object:
    """Return a site's own device, and take `train.device` out of its keys. The flag wins."""
    given = keys.pop("train.device", "")
    return flag or given


def _own_keys(file: Path | None, overrides: list[str] | None) -> dict[str, object]:
    """Return a site's own settings by dotted key: those of its file, and over them `--set`."""
    tables = read_tables(file, parse_overrides(overrides or []))
    data = tables.pop("data") if isinstance(tables.get("data"), dict) else {}
    return flatten(tables) | {f"data.{key}": value for key, value in data.items()}
