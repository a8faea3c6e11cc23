"""`python -m benchmarks`: parses and prints, nothing else."""

from pathlib import Path
from typing import Annotated

import jax
import transformers
import typer

from benchmarks import everyday, frameworks, gpu, linear_attention, models, operators, report
from benchmarks.measure import measure
from recipes.cli import Command
from zoo.cli.console import progress
from zoo.tools.tables import printable

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=Command)
def main(
    words: Annotated[
        list[str] | None,
        typer.Argument(help='Run the rows that contain any of these, as in "forward, conv".'),
    ] = None,
    compare: Annotated[
        Path | None, typer.Option(help="An earlier results.json. Exits with 1 if a ratio has grown.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed calls of each. Slow rows take fewer.")] = 5,
    out: Annotated[Path, typer.Option(help="Gets results.json, .md and .png.")] = Path("build/bench"),
) -> None:
    """Time the zoo beside PyTorch, llama.cpp, plain XLA and this machine's roofline."""
    old = report.read_ratios(compare) if compare else {}
    modules = (
        [gpu]
        if jax.default_backend() == "gpu"
        else [operators, everyday, linear_attention, models, frameworks]
    )
    every = [row for module in modules for row in module.ROWS]
    rows = [row for row in every if any(word in f"{row.group}, {row.name}" for word in words or [""])]
    if not rows:
        raise ValueError(
            f"No row contains that. They are: {'; '.join(dict.fromkeys(r.name for r in every))}."
        )
    out.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    jax.config.update("jax_enable_compilation_cache", False)  # or it would hide the time to compile

    results = []
    with progress(len(rows)) as advance:
        for row in rows:
            advance(f"{row.group}, {row.name}")
            results.append(measure(row, rounds))
            report.write(results, out)  # after each row, so that an interrupted run leaves what it measured
    print(printable(report.table(results)))
    print(f"The table, a chart and JSON are in {out}.")
    if slower := report.regressions(results, old):
        print("\nRegressions:", *slower, sep="\n  ")
        raise typer.Exit(1)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
