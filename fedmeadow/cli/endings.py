"""How every command ends: with a message and an exit status, never with a traceback."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import typer
from typer.core import TyperGroup

from fedmeadow.cli.terminal import OutputClosedError, gating_libraries, say, say_lines
from fedmeadow.common.errors import InputError, RunError, explain, raised_at
from fedmeadow.common.text import escape_controls

TRACEBACK_VARIABLE = "FEDMEADOW_TRACEBACK"

_RESUME = "Completed rounds are saved. To go on, add --resume, with the run's folder as --out."
_REPEAT = "Completed rounds are saved. To go on, repeat the command with its folder as --out."
# The other commands leave nothing to go on from.
_AFTER_INTERRUPT = {
    "run": _RESUME,
    "serve": _RESUME,
    "compare": _REPEAT,
    "diagnose": _REPEAT,
    "rank": _REPEAT,
    "leave-out": _REPEAT,
    "join": "This site's state is saved. To rejoin the run, repeat the command.",
}


class GuardedGroup(TyperGroup):
    """The root of the commands, so that none can be left outside the guard."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_status(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_status(ctx), gating_libraries():
            return super().invoke(ctx)


@contextmanager
def _exit_status(context: click.Context) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, SystemExit):
        raise
    except click.ClickException as error:  # Typer prints it, and it quotes the arguments
        error.message = escape_controls(error.message, keep="\n")  # type: ignore[misc]
        raise
    except OutputClosedError:
        raise typer.Exit(141) from None  # as a shell reports SIGPIPE
    except KeyboardInterrupt:
        say(f"Interrupted. {_AFTER_INTERRUPT.get(context.invoked_subcommand or '', '')}".strip())
        raise typer.Exit(130) from None
    except BaseException as error:  # a panic in a Rust library is no Exception
        _report(error)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _report(error: BaseException) -> None:
    if os.environ.get(TRACEBACK_VARIABLE, "") not in ("", "0"):
        say_lines("".join(traceback.format_exception(error)).rstrip())
    say_lines(f"Error: {explain(error)}")
    if not isinstance(error, InputError | RunError):
        say(f"Raised at {raised_at(error)}. {TRACEBACK_VARIABLE}=1 shows how it got there.")
