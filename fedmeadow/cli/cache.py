"""The commands for the cache of decoded images."""

from typing import Annotated

import typer

from fedmeadow.cli.terminal import show
from fedmeadow.common.cache_folder import CacheEntry, cache_folder, list_cache, prune_cache
from fedmeadow.common.text import size_in_words

commands = typer.Typer(
    help="List or prune the cache of decoded images and text features.", no_args_is_help=True
)


@commands.command("list")
def list_entries() -> None:
    """Show each cached source, with its size and its last use."""
    entries = list_cache()
    _show(entries)
    show(f"{cache_folder()} holds {size_in_words(sum(entry.size for entry in entries))}.")


@commands.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Remove what was idle this long.")] = 30,
    everything: Annotated[bool, typer.Option("--all", help="Remove all, downloads too.")] = False,
) -> None:
    """Remove decoded images that are idle, or whose source is gone."""
    removed = prune_cache(days, everything)
    _show(removed)
    show(f"Freed {size_in_words(sum(entry.size for entry in removed))} in {cache_folder()}.")


def _show(entries: list[CacheEntry]) -> None:
    for entry in entries:
        source = entry.source or "(not known)"
        if entry.source and entry.is_orphan:
            source += " (gone)"
        show(f"{size_in_words(entry.size):>10}  {entry.idle_days:4.0f} days idle  {source}")
