"""The commands for a federation's credentials."""

from pathlib import Path
from typing import Annotated

import typer

from fedmeadow.cli.shared import split_list
from fedmeadow.cli.terminal import say, show
from fedmeadow.common.errors import InputError

commands = typer.Typer(no_args_is_help=True, help="Make and change a federation's credentials.")

Folder = Annotated[Path, typer.Argument(help="The federation's folder.")]
Site = Annotated[str, typer.Argument(help="The site's name.")]
Hosts = typer.Option(metavar="A,B,...", help="How sites reach the server.")
_REGISTER = "With a SuperLink, `register` next."


@commands.command()
def create(
    folder: Folder,
    host: Annotated[str, Hosts],
    sites: Annotated[str, typer.Option(metavar="A,B,...", help="The sites' names.")],
) -> None:
    """Make an authority, the server's certificate, and a bundle for each site."""
    from fedmeadow.deployment.issuing import create_federation

    if not split_list(host):
        raise InputError("--host needs the name or address at which sites reach the server.")
    create_federation(folder, split_list(host), split_list(sites))
    show(f"Keep {folder / 'server'} on the server. Give each site its own of {folder / 'sites'}.")
    show(f"Move {folder / 'authority'} to a safe place. `add`, `replace` and `renew` need it.")


@commands.command()
def add(folder: Folder, name: Site) -> None:
    """Make a bundle for one more site."""
    from fedmeadow.deployment.issuing import add_sites, bundle_warnings

    add_sites(folder, [name])
    show(f"Give {name} the folder {folder / 'sites' / name}. {_REGISTER}")
    for warning in bundle_warnings(folder, name):
        show(warning)


@commands.command()
def replace(folder: Folder, name: Site) -> None:
    """Give a site a new token and key. Its old bundle stops working."""
    from fedmeadow.deployment.issuing import bundle_warnings, replace_site

    replace_site(folder, name)
    show(f"Give {name} the new folder {folder / 'sites' / name}. {_REGISTER}")
    for warning in bundle_warnings(folder, name):
        show(warning)


@commands.command()
def revoke(folder: Folder, name: Site) -> None:
    """Shut a site out. A running `serve` drops it at once."""
    from fedmeadow.deployment.issuing import revoke_site

    revoke_site(folder, name)
    show(f"Revoked {name}. {_REGISTER}")


@commands.command()
def renew(
    folder: Folder,
    host: Annotated[str | None, Hosts] = None,
    new_authority: Annotated[
        bool, typer.Option("--new-authority", help="The first step, without the authority's key.")
    ] = False,
) -> None:
    """Give the server a new certificate, for the same or other host names. Bundles stay valid."""
    from fedmeadow.deployment.certificates import describe_expiry
    from fedmeadow.deployment.issuing import add_authority, renew_server

    if new_authority and host:
        raise InputError("Give --host in the second step, after the sites have the new authority.")
    if new_authority:
        show(
            f"Have every site put {add_authority(folder)} into its bundle. It holds no secret, and "
            "works with today's certificate too. After that, run `renew` without --new-authority."
        )
        return
    renewed = renew_server(folder, split_list(host or ""))
    show(describe_expiry(renewed.certificate.not_valid_after_utc))
    show(f"It is for {', '.join(renewed.hosts)}. Restart `serve`, or the SuperLink and its proxy.")
    if host:
        show("A site whose bundle names another host needs --server HOST:PORT.")


@commands.command()
def register(
    folder: Folder,
    superlink: Annotated[
        str, typer.Option(metavar="CONNECTION", help="A SuperLink of your Flower config.")
    ],
    force: Annotated[
        bool, typer.Option("--force", help="Go on even if that removes every key.")
    ] = False,
) -> None:
    """Make a SuperLink's named keys those of this federation's sites."""
    from fedmeadow.deployment.credentials import ServerCredentials
    from fedmeadow.deployment.superlink.control import register_sites

    credentials = ServerCredentials(folder, say)
    credentials.check_certificate()
    added, removed = register_sites(superlink, credentials, force)
    show(f"Registered: {', '.join(added) or 'none'}. Removed: {', '.join(removed) or 'none'}.")
