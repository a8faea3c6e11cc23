"""`python -m recipes.train`: parses and prints, nothing else."""

import logging
import signal
import sys
import warnings
from typing import Any

import typer

from recipes.train.commands import lm, superres

app = typer.Typer(
    help="Train a real model with the forward and backward passes on the zoo's kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for commands in (lm, superres):
    app.add_typer(commands.app)


def _quiet_failed_saves() -> None:
    """When a save fails, the run says why. orbax's threads would add a traceback for each array."""

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)


if __name__ == "__main__":
    # Until a run has something to save, Ctrl-C ends the process at once.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    _quiet_failed_saves()
    app(prog_name="python -m recipes.train")
