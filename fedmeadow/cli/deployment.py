"""The commands for separate machines."""

from pathlib import Path
from typing import Annotated

import typer

from fedmeadow import api
from fedmeadow.cli.progress import live_progress
from fedmeadow.cli.results import format_summary
from fedmeadow.cli.shared import (
    Factory,
    Federation,
    File,
    Insecure,
    Out,
    Overrides,
    Resume,
    split_list,
)
from fedmeadow.cli.terminal import say, show, show_lines
from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.common.errors import InputError

commands = typer.Typer()
federation = typer.Typer(no_args_is_help=True, help="Make and change a federation's credentials.")
commands.add_typer(federation, name="federation")

Data = Annotated[str, typer.Option(help="This site's images, as for data.source.")]
Bundle = Annotated[Path | None, typer.Option(help="This site's folder of credentials.")]
Server = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: the bundle's.")]
Name = Annotated[str | None, typer.Option(help="This site's name, with --insecure.")]
Folder = Annotated[Path, typer.Argument(help="The federation's folder.")]
Link = Annotated[str, typer.Option(metavar="CONNECTION", help="From your Flower config.")]


@commands.command()
def partition(
    out: Annotated[Path, typer.Option(help="Gets sites/NAME/ and experiment.toml.")],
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
    file: File = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    federation: Federation = None,
    address: Annotated[str, typer.Option(metavar="HOST:PORT")] = api.DEFAULT_ADDRESS,
    insecure: Insecure = False,
) -> None:
    """Run an experiment with sites that `join` this process over gRPC."""
    with live_progress() as report:
        summary = api.serve(
            file,
            parse_overrides(overrides or []),
            out=out,
            resume=resume,
            federation=federation,
            address=address,
            insecure=insecure,
            report=report,
        )
    show_lines(format_summary(summary))


@commands.command()
def join(
    data: Data,
    bundle: Bundle = None,
    server: Server = None,
    state: Annotated[Path | None, typer.Option(help="Keeps private state and models.")] = None,
    max_width: Annotated[float, typer.Option(help="The widest model to run here.")] = 1.0,
    factory: Factory = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the server.")] = 600,
    name: Name = None,
    insecure: Insecure = False,
) -> None:
    """Take part in a run that is served, with this site's own data."""
    from fedmeadow.client.settings import SiteSettings
    from fedmeadow.deployment import join as joining

    connection = joining.choose_connection(bundle, server, name, insecure)
    own = {"name": connection.name, "data": data, "state": str(state or "")}
    site = SiteSettings.of(own | {"max-width": max_width, "factories": factory or ""})
    assert site is not None
    show(f"The models are in {joining.join(connection, site, wait, say)}")


@commands.command()
def check(
    data: Data,
    bundle: Bundle = None,
    server: Server = None,
    superlink: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Check this SuperLink instead.")
    ] = None,
    name: Name = None,
    insecure: Insecure = False,
) -> None:
    """Check a site's data and, given its bundle, its connection."""
    from fedmeadow.client.settings import SiteSettings
    from fedmeadow.deployment import join as joining

    site = SiteSettings.of({"name": "site", "data": data})
    assert site is not None
    show(joining.check_data(site, say))
    if bundle or server or superlink:
        connection = joining.choose_connection(bundle, server, name, insecure)
        if superlink:
            show(joining.check_superlink(superlink, connection.authority))
        else:
            show(joining.check_server(connection))


@federation.command()
def create(
    folder: Folder,
    host: Annotated[str, typer.Option(metavar="A,B,...", help="How sites reach the server.")],
    sites: Annotated[str, typer.Option(metavar="A,B,...", help="The sites' names.")],
) -> None:
    """Make an authority, the server's certificate, and a bundle for each site."""
    from fedmeadow.deployment.credentials import create_federation

    if not split_list(host):
        raise InputError("--host needs the name or address at which sites reach the server.")
    create_federation(folder, split_list(host), split_list(sites))
    show(f"Keep {folder / 'server'} on the server. Give each site its own of {folder / 'sites'}.")


@federation.command()
def add(folder: Folder, name: str) -> None:
    """Make a bundle for one more site."""
    from fedmeadow.deployment.credentials import add_sites

    add_sites(folder, [name])
    show(f"Give {name} the folder {folder / 'sites' / name}. With a SuperLink, `register` next.")


@federation.command()
def revoke(folder: Folder, name: str) -> None:
    """Shut a site out. A running `serve` drops it at once."""
    from fedmeadow.deployment.credentials import revoke_site

    revoke_site(folder, name)
    show(f"Revoked {name}. With a SuperLink, `register` next.")


@federation.command()
def register(folder: Folder, superlink: Link) -> None:
    """Make a SuperLink's named keys those of this federation's sites."""
    from fedmeadow.deployment.superlink import register_sites

    added, removed = register_sites(superlink, folder)
    show(f"Registered: {', '.join(added) or 'none'}. Removed: {', '.join(removed) or 'none'}.")
