"""What the recipes' command lines share: errors in one line, and output for a person who is waiting."""

import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from recipes.extra import missing_extra


def fail(message: object, status: int = 1) -> NoReturn:
    print("Error:", *str(message).split(), file=sys.stderr)
    raise typer.Exit(status)


class Command(TyperCommand):
    """A command that reports bad input in one line."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            fail(error.format_message(), status=2)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # the reader has seen enough, and typer exits quietly
        except ModuleNotFoundError as missing:
            fail(missing_extra(missing))
        except (ValueError, OSError, NotImplementedError, FloatingPointError) as error:
            fail(error)


def status(message: str) -> None:
    """Tell a person who is watching what the wait is for."""
    if sys.stderr.isatty():
        print(message, file=sys.stderr)


def print_as_written(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
