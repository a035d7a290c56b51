"""How every command ends: with a message and an exit status, never with a traceback."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_type_hints

import click
import typer
from typer.core import TyperArgument, TyperGroup

from fedmeadow.cli.terminal import gating_libraries, output_is_closed, say, say_lines
from fedmeadow.common.errors import InputError, RunError, explain, raised_at
from fedmeadow.common.text import escape_controls

TRACEBACK_VARIABLE = "FEDMEADOW_TRACEBACK"
_SIGPIPE = 141  # the exit status by which a shell reports that signal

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

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        _restore_argument_help(self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_status(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_status(ctx), gating_libraries():
            return super().invoke(ctx)


def _restore_argument_help(command: click.Command) -> None:
    """Give positional arguments their help, which Click 8.5 erases after Typer 0.20 has set it."""
    for parameter in command.params:
        if isinstance(parameter, TyperArgument) and command.callback:
            hints = get_type_hints(command.callback, include_extras=True)
            parameter.help = hints[str(parameter.name)].__metadata__[0].help
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            _restore_argument_help(inner)


@contextmanager
def _exit_status(context: click.Context) -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # Rich exits when its help is cut off
            raise typer.Exit(_SIGPIPE) from None
        raise
    except click.ClickException as error:  # Typer prints it, and it quotes the arguments
        error.message = escape_controls(error.message, keep="\n")  # type: ignore[misc]
        raise
    except KeyboardInterrupt:
        say(f"Interrupted. {_AFTER_INTERRUPT.get(context.invoked_subcommand or '', '')}".strip())
        raise typer.Exit(130) from None
    except BaseException as error:  # a panic in a Rust library is no Exception
        if isinstance(error, BrokenPipeError) and output_is_closed():  # a socket's is a failure
            raise typer.Exit(_SIGPIPE) from None
        _report(error)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _report(error: BaseException) -> None:
    if os.environ.get(TRACEBACK_VARIABLE, "") not in ("", "0"):
        say_lines("".join(traceback.format_exception(error)).rstrip())
    say_lines(f"Error: {explain(error)}")
    if not isinstance(error, InputError | RunError):
        say(f"Raised at {raised_at(error)}. {TRACEBACK_VARIABLE}=1 shows how it got there.")
