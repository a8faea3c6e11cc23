"""The subcommands. Each parses and prints: the work is in zoo/tools, or for the course in this folder."""

import contextlib
import dataclasses
import os
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from zoo.backends.extras import MissingExtraError
from zoo.cli.calls import parse_case
from zoo.cli.console import err, out, print_json, progress, report
from zoo.cli.new import write_package
from zoo.cli.progress import course, next_lesson
from zoo.core import arguments, registry
from zoo.core.cases import Case
from zoo.core.config import TARGETS, config
from zoo.tools import plugins
from zoo.tools.bench import bench_case
from zoo.tools.compiling import compile as compiler
from zoo.tools.compiling.chips import CHIPS, DEFAULT_CHIPS, with_backward
from zoo.tools.doctor import diagnose
from zoo.tools.tables import metric, rich_table
from zoo.tools.tune import search
from zoo.tools.verify import outcome

app = typer.Typer(
    help="Neural-network operators as tiled Pallas kernels, and the lessons that explain them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OP]...", help="Operators, by name or as FILE.py:NAME. Without any, all of them."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Dtype = Annotated[str | None, typer.Option(help="Run every case in float32, bfloat16 or float16.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="An array, once for each in order: 512x768, 512:int32 or bias=768."),
]
Options = Annotated[list[str] | None, typer.Option("--option", help="Another argument, such as dim=-1.")]
Grad = Annotated[bool, typer.Option("--grad", help="Include the backward pass of the call.")]


def _operators(names: list[str] | None) -> list[registry.Operator]:
    if not names:
        plugins.load()
        return registry.operators()
    return [plugins.operator(name) for name in dict.fromkeys(names)]


def _in_type(cases: Sequence[Any], dtype: str | None) -> list[Any]:
    if dtype is not None:
        arguments.one_of("--dtype", dtype, arguments.FLOAT_TYPES)
    return [case.using(dtype=dtype or case.dtype) for case in cases]


def _given_case(shapes: list[str] | None, options: list[str] | None, dtype: str | None) -> Case | None:
    if options and not shapes:
        raise ValueError("--option describes a call of your own, so it needs --shape for each array.")
    return parse_case(shapes, options or [], dtype) if shapes else None


@contextlib.contextmanager
def _calling(name: str, case: Case) -> Iterator[None]:
    """Whatever a user's function raises for a user's shapes is bad input."""
    try:
        yield
    except (ValueError, OSError):
        raise
    except Exception as error:
        raise ValueError(f"{name} failed for {case.name}. {type(error).__name__}: {error}") from error


def _machine() -> dict[str, str]:
    return {"jax": jax.__version__, "device": jax.devices()[0].device_kind}


@app.command("list")
def list_operators(as_json: AsJson = False) -> None:
    """List the operators."""
    rows = [{"operator": op.name, "family": op.family, "summary": op.summary} for op in _operators(None)]
    if as_json:
        print_json(rows)
    else:
        out.print(rich_table(list(rows[0]), [list(row.values()) for row in rows]))


@app.command()
def check(
    names: Names = None,
    dtype: Dtype = None,
    as_json: AsJson = False,
    target: Annotated[str | None, typer.Option(help=f"As in zoo.config: {', '.join(TARGETS)}.")] = None,
) -> None:
    """Check operators on this machine's device: values and gradients, against float64 references."""
    jobs = [(op, case) for op in _operators(names) for case in _in_type(op.cases.checks, dtype)]
    machine, results = _machine(), []
    with config(target=target), progress(len(jobs)) as advance:
        for op, case in jobs:
            advance(op.name)
            results.append(outcome(op, case))
    report(results, lambda r: f"{r.case} ({r.dtype}):\n{r.error}", as_json, **machine)


@app.command()
def bench(
    names: Names = None,
    dtype: Dtype = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed calls of each.")] = 9,
    as_json: AsJson = False,
) -> None:
    """Time operators beside plain JAX. A ratio below 1 means that the zoo is faster."""
    jobs = [(op, case) for op in _operators(names) for case in _in_type(op.cases.benchmarks, dtype)]
    machine, timings = _machine(), []
    with progress(len(jobs)) as advance:
        for op, case in jobs:
            advance(op.name)
            with _calling(op.name, case):
                timings.append(bench_case(op, case, rounds=rounds))
    if as_json:
        return print_json(timings, **machine)
    rows = [
        [
            t.operator,
            t.case,
            f"{t.seconds * 1e3:.1f}",
            f"{t.peer_seconds * 1e3:.1f} {t.peer}",
            f"{t.ratio:.2f}",
            metric(t.flops / t.seconds),
        ]
        for t in timings
    ]
    out.print(rich_table(["operator", "case", "zoo ms", "peer ms", "ratio", "FLOP/s"], rows))


@app.command()
def tune(
    name: Annotated[str, typer.Argument(metavar="OP", help="An operator, or FILE.py:FUNCTION.")],
    shapes: Shapes = None,
    options: Options = None,
    dtype: Dtype = None,
    grad: Grad = False,
    max_seconds: Annotated[float, typer.Option(help="The time for each search.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Find this machine's fastest tiles and keep them. Without --shape, for the operator's benchmarks."""
    given, fn = _given_case(shapes, options, dtype), plugins.function(name)
    cases = [given] if given else _in_type(plugins.operator(name).cases.benchmarks, dtype)
    tunings = []
    with progress(len(cases)) as advance:
        for case in cases:
            advance(case.name)
            with _calling(name, case):
                call = with_backward(case.bind(fn)) if grad else case.bind(fn)
                tunings.append(
                    search(call, case.arrays(), name=name, case=case.name, max_seconds=max_seconds)
                )
    if as_json:
        return print_json([dataclasses.asdict(t) | {"speedup": t.speedup} for t in tunings], **_machine())
    for t in tunings:
        out.print(f"{t.operator}, {t.case}", soft_wrap=True)
        out.print(rich_table(*t._table()))
        kept = t.winner is t.candidates[0]
        out.print("The default stays.\n" if kept else f"The winner is {t.speedup:.2f} times as fast.\n")
    out.print(f"Stored in {tunings[0].file}", soft_wrap=True)


@app.command("compile")
def compile_operators(
    names: Names = None,
    shapes: Shapes = None,
    options: Options = None,
    dtype: Dtype = None,
    grad: Grad = False,
    chip: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(CHIPS)}. Without any, the first three.")
    ] = None,
    lower_only: Annotated[bool, typer.Option("--lower-only", help="Do not run the real compilers.")] = False,
    env: Annotated[
        Path | None, typer.Option(help="The environment with the compilers. By default .venv-compile.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes to compile in.")] = min(os.cpu_count() or 1, 4),
    as_json: AsJson = False,
) -> None:
    """Compile for TPU and GPU, with neither. Without --shape, each realistic case, forward and backward."""
    given, chips = _given_case(shapes, options, dtype), chip or list(DEFAULT_CHIPS)
    if given is None:
        if dtype is not None:
            arguments.one_of("--dtype", dtype, arguments.FLOAT_TYPES)
        planned = compiler.plan(_operators(names), chips, dtype)
    elif names and len(names) == 1:
        with _calling(names[0], given):
            planned = compiler.plan_call(plugins.function(names[0]), given.using(grad=grad), chips)
    else:
        raise ValueError("--shape describes one call, so name one operator or one FILE.py:FUNCTION.")
    pythons = {} if lower_only else compiler.find_pythons(env)
    if any(CHIPS[name].platform not in pythons for name in chips):
        err.print(compiler.LOWERED_ONLY + ("" if lower_only else f" {compiler.HOW_TO_INSTALL}"))
    with progress(len(planned)) as advance:
        builds = compiler.compile_all(planned, pythons, processes=jobs, done=lambda b: advance(b.operator))
    for build in builds:
        if build.kernels and not as_json:
            lines = [f"{build.operator}, {build.case} ({build.dtype}) on {build.chip}"]
            out.print("\n  ".join([*lines, *(kernel.summary for kernel in build.kernels)]), soft_wrap=True)
    report(builds, lambda b: f"{b.case} ({b.dtype}) on {b.chip}:\n{b.explanation}", as_json)


@app.command()
def new(name: Annotated[str, typer.Argument(help="The operator's name, such as squared_relu.")]) -> None:
    """Write a package with a working operator into a new folder, as a start for your own."""
    plugins.load()
    folder = write_package(name, Path())
    install = shlex.join([sys.executable, "-m", "pip", "install", "--editable", f"./{folder}"])
    out.print(f"Wrote {folder}/, whose README.md says how to make it yours. Next:\n", soft_wrap=True)
    out.print(f"  {install}\n  zoo check {name}", soft_wrap=True)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Report versions, devices and the target in use, and say how to mend a mismatch."""
    diagnosis = diagnose()
    if as_json:
        print_json(diagnosis.findings)
    else:
        out.print(rich_table(*diagnosis._table()))
    raise typer.Exit(0 if diagnosis.healthy else 1)


@app.command()
def lab(
    folder: Annotated[Path, typer.Argument(help="Where your copy of the lessons lives.")] = Path(
        "zoo-lessons"
    ),
    browser: Annotated[bool, typer.Option(help="Open a browser.")] = True,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default 8888, or the next free one.")
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Use your GPU in the lessons that can.")] = False,
) -> None:
    """Copy the lessons into a folder and open them in JupyterLab. Files that you changed are kept."""
    from zoo.cli.lab import open_lab

    raise typer.Exit(open_lab(folder, browser=browser, port=port, gpu=gpu))


@app.command("progress")
def show_progress(as_json: AsJson = False) -> None:
    """Show which exercises you have passed, your best speeds, and what comes next."""
    lessons = course()
    ahead = next_lesson(lessons)
    if as_json:
        return print_json(lessons, next=ahead and ahead.to_do[0])
    rows = [[f"{x.lesson}. {x.title}", " ".join(x.passed), " ".join(x.to_do)] for x in lessons]
    out.print(rich_table(["lesson", "passed", "to do"], rows))
    if best := [[number, f"{ratio:.2f}"] for x in lessons for number, ratio in x.best_ratios.items()]:
        out.print("", rich_table(["speed challenge", "your best time over the zoo's"], best), sep="\n")
    if ahead is None:
        return out.print("\nYou have passed every exercise.")
    passed, to_do = sum(len(x.passed) for x in lessons), sum(len(x.to_do) for x in lessons)
    out.print(f"\n{passed} of {passed + to_do} exercises passed.")
    out.print(f"Next: exercise {ahead.to_do[0]}, in {ahead.notebook}", soft_wrap=True)


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: err.print(f"zoo: warning: {message}")
            app()
    except (ValueError, OSError, MissingExtraError) as error:
        err.print(f"zoo: {error}")
        raise SystemExit(2) from None
