"""What the `zoo` command prints: results on standard output, and progress and warnings on standard error."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from zoo.tools.tables import rich_table

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call at each step: it moves a bar in a terminal, and prints new labels in a log."""
    label_column = TextColumn("{task.description}", markup=False)
    columns = [label_column, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()]
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task, seen = bar.add_task("", total=total), set()

        def advance(label: str) -> None:
            bar.update(task, description=label, advance=1)
            if not err.is_terminal and label not in seen:
                seen.add(label)
                err.print(f"[{bar.tasks[0].completed:.0f}/{total}] {label}")

        yield advance


def print_json(results: Sequence[Any], **about: Any) -> None:
    rows = [row if isinstance(row, dict) else dataclasses.asdict(row) for row in results]
    typer.echo(json.dumps({"version": 1, **about, "results": rows}, indent=2, default=str))


def report(results: Sequence[Any], failure: Callable[[Any], str], as_json: bool, **about: Any) -> None:
    """Print results that have an `operator` and an `error`, and exit with 1 if any has failed."""
    failed = [result for result in results if result.error]
    if as_json:
        print_json(results, **about, passed=len(results) - len(failed), failed=len(failed))
    else:
        rows = []
        for name in dict.fromkeys(result.operator for result in results):
            errors = [result.error for result in results if result.operator == name]
            rows.append([name, f"{errors.count(None)} of {len(errors)}", "FAILED" if any(errors) else "ok"])
        out.print(rich_table(["operator", "passed", ""], rows))
        for result in failed:
            out.print(f"\n{result.operator}, {failure(result)}", soft_wrap=True)
        out.print(f"\n{len(results) - len(failed)} passed, {len(failed)} failed")
    raise typer.Exit(1 if failed else 0)
