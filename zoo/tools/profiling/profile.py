"""`zoo.profile`: where a function's time goes, and how near each part comes to the roofline."""

import collections
import dataclasses
import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from zoo.core import arguments
from zoo.core.config import override
from zoo.core.jit import over_leaves
from zoo.core.operands import is_array
from zoo.core.target import current_target
from zoo.tools.bench import race
from zoo.tools.explain import Explanation
from zoo.tools.launches.costs import describe_launch
from zoo.tools.launches.tracing import find_launches
from zoo.tools.profiling.parts import Part, Site
from zoo.tools.profiling.replay import Replay, Run, evaluate
from zoo.tools.roofline import Roofline, given_or_measured
from zoo.tools.tables import Tabular, duration, metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_SHOWN = 20
_LARGEST_TABLE = 2**16  # an integer operand with more elements is data, and steers no grid


@dataclasses.dataclass(frozen=True)
class Row:
    """The work of one name on one source line. The figures are totals over its calls.

    Attributes:
        name: The zoo operator or kernel. For plain JAX, the functions or primitives on the line.
        source: The line of your code, and the function that it is in.
        is_kernel: Whether it launches a Pallas kernel.
        share: Its part of the time of all the rows, from 0 to 1.
        bytes: The least that it must move: each operand and each result once.
        roofline_fraction: The least time that the roofline allows, over the time that it took.
    """

    name: str
    source: str
    is_kernel: bool
    calls: int
    seconds: float
    share: float
    flops: int
    bytes: int
    roofline_fraction: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Profile(Tabular):
    """Where a function's time goes. It prints as a table.

    Attributes:
        rows: The slowest first.
        seconds: The time of the whole function under one `jax.jit`.
        roofline: What the rows are held against.
        trace: The file for Perfetto, if one was asked for.
    """

    rows: tuple[Row, ...]
    seconds: float
    roofline: Roofline
    trace: Path | None = None

    @property
    def parts_seconds(self) -> float:
        """The time of all the rows."""
        return sum(row.seconds for row in self.rows)

    def by_operator(self) -> "Profile":
        """The same profile, with one row for each name."""
        groups = collections.defaultdict(list)
        for row in self.rows:
            groups[row.name, row.is_kernel].append(row)
        rows = [
            _merge(g, g[0].name, g[0].source if len(g) == 1 else f"{len(g)} lines") for g in groups.values()
        ]
        return dataclasses.replace(self, rows=_slowest_first(rows))

    def plot(self, rows: int = 12) -> "Figure":
        """Draw a bar for each of the slowest rows."""
        from zoo.tools.plots import plot_profile

        return plot_profile(self, rows)

    def plot_roofline(self) -> "Figure":
        """Place the slowest rows under the roofline, at the speed that they reached."""
        work = {f"{r.name}\n{r.source}".strip(): (r.flops, r.bytes, r.seconds) for r in self.rows}
        return self.roofline.plot(work)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        def cells(row: Row, kind: str) -> list[str]:
            figures = duration(row.seconds), f"{row.share:.0%}", metric(row.flops), metric(row.bytes, "B")
            return [row.name, kind, row.source, f"{row.calls:,}", *figures, f"{row.roofline_fraction:.0%}"]

        rows = [cells(row, "kernel" if row.is_kernel else "JAX") for row in self.rows[:_ROWS_SHOWN]]
        if rest := self.rows[_ROWS_SHOWN:]:
            rows.append(cells(_merge(rest, f"{len(rest)} more", ""), ""))
        header = ["operator", "kind", "source", "calls", "time", "share", "FLOPs", "bytes", "of roofline"]
        return header, rows or [["no work on arrays"] + [""] * 8]

    def _notes(self) -> Sequence[str]:
        roof = self.roofline
        notes = [
            f"The whole function takes {duration(self.seconds)}. "
            f"Its parts, each compiled and timed on its own, take {duration(self.parts_seconds)}.",
            f"Roofline of {roof.name}: {metric(roof.flops_per_second, 'FLOP/s')}, "
            f"{metric(roof.bytes_per_second, 'B/s')}.",
        ]
        if self.parts_seconds > 2 * self.seconds:
            notes.append("The parts take far longer: XLA fuses them, or they are too small to time alone.")
        if any(row.roofline_fraction > 1.005 for row in self.rows[:_ROWS_SHOWN]):
            notes.append("Above 100%: the data lay in a cache, or the roofline is too low for this work.")
        return notes + ([f"Trace for Perfetto: {self.trace}"] if self.trace else [])


def profile(
    fn: Callable[..., Any],
    *args: Any,
    rounds: int = 5,
    trace: str | os.PathLike[str] | None = None,
    roofline: Roofline | None = None,
) -> Profile:
    """Time each operator in `fn(*args)`, with its FLOPs, its bytes and its fraction of the roofline.

    The function is traced and cut into parts: each zoo operator, each kernel, each costly primitive, and
    the remaining plain JAX of each source line. The parts are compiled separately and run in order on the
    real values, so XLA fuses nothing across them. The time of the whole function is given beside theirs.

    Args:
        fn: Any function that `jax.jit` takes: plain JAX, zoo operators, your own kernels, or a mix.
            It runs several times.
        *args: Its arguments. Arrays are traced, and everything else reaches `fn` as it is.
        rounds: How often everything is timed. Each time is the median.
        trace: A folder. `jax.profiler` writes a trace for Perfetto into it, with a span for each part.
        roofline: By default this machine's, which takes about a second to measure, once.

    Returns:
        A report that prints as a table, with `rows`, `seconds`, `by_operator()`, `plot()` and
        `plot_roofline()`.

    Examples:
        >>> x = jnp.ones((64, 64))
        >>> report = zoo.profile(lambda x: zoo.silu(x @ x), x)
        >>> sorted((row.name, row.calls, row.bytes) for row in report.rows)
        [('dot_general', 1, 32768), ('silu', 1, 32768)]
    """
    arguments.whole_number("rounds", rounds, least=1)
    if not callable(fn):
        raise TypeError(f"fn must be a function, but got {type(fn).__name__}. Write zoo.profile(fn, *args).")
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves(args)):
        raise TypeError("zoo.profile runs the function, so it needs real arrays, outside any jax.jit.")
    if trace is not None:
        if not isinstance(trace, str | os.PathLike):
            raise TypeError(f'trace must be a folder, such as trace="traces", but got {trace!r}.')
        Path(trace).mkdir(parents=True, exist_ok=True)
    roofline = given_or_measured(roofline)

    call, arrays = over_leaves(is_array, fn, args)
    whole, operands = _traced(call, arrays.values())
    replay, count = Replay(), _counter()

    def runs() -> Iterable[Run]:
        return replay.run(whole, operands, Site())

    def key(run: Run) -> tuple[str, str, bool]:
        return run.part.name, run.part.site.source, run.part.is_kernel

    # The first pass compiles and counts, and the others time.
    costs: dict[tuple[str, str, bool], list[tuple[int, int, int]]] = collections.defaultdict(list)
    for run in runs():
        if not run.part.is_scalar:
            costs[key(run)].append((run.repeats, *count(run)))
    times: dict[tuple[str, str, bool], list[float]] = collections.defaultdict(lambda: [0.0] * rounds)
    for n in range(rounds):
        for run in runs():
            times[key(run)][n] += 0 if run.part.is_scalar else run.repeats * run.seconds
    seconds = {k: statistics.median(times[k]) for k in costs}
    rows = [
        Row(
            *k,
            calls=sum(n for n, _, _ in cost),
            seconds=seconds[k],
            share=seconds[k] / sum(seconds.values()),
            flops=sum(n * flops for n, flops, _ in cost),
            bytes=sum(n * moved for n, _, moved in cost),
            roofline_fraction=sum(n * roofline.seconds(*work) for n, *work in cost) / seconds[k],
        )
        for k, cost in costs.items()
    ]

    @jax.jit
    def whole_function(*operands: Any) -> list[Any]:
        return evaluate(whole, *operands)

    (whole_times,) = race([lambda: whole_function(*operands)], rounds=rounds)
    file = None if trace is None else _record(Path(trace), runs(), lambda: whole_function(*operands))
    return Profile(_slowest_first(rows), statistics.median(whole_times), roofline, file)


def _traced(call: Callable[..., Any], arrays: Iterable[Any]) -> tuple[Part, list[Any]]:
    """The function for this machine alone, without its dead code, and its operands.

    The arrays that it closes over are operands too, or XLA would spend its time on them as constants.
    """
    with override(pinned=current_target()):
        try:
            closed = jax.make_jaxpr(call)(*arrays)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "zoo.profile traces the function as jax.jit does, but it needs the value of an array in "
                "Python, as the error above shows. Profile the step inside that code instead."
            ) from error
    live, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.outvars), instantiate=True)
    whole = Part(Site(), [], live.eqns, invars=[*live.constvars, *live.invars], outvars=live.outvars)
    operands = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in (*closed.consts, *arrays)]
    return whole, jax.block_until_ready(operands)


def _counter() -> Callable[[Run], tuple[int, int]]:
    """A function that gives the FLOPs and bytes of a run.

    A kernel is counted as `zoo.explain` counts it, without the tiles that it skips and the parts of a table
    or a cache that it never reads.
    """
    counted: dict[Hashable, tuple[int, int]] = {}

    def count(run: Run) -> tuple[int, int]:
        part = run.part
        if not part.is_kernel:
            return part.plain_flops, part.bytes
        integers = [x for x in run.operands if jnp.issubdtype(jax.typeof(x).dtype, jnp.integer)]
        key = part.program, *(np.asarray(x).tobytes() for x in integers if np.size(x) <= _LARGEST_TABLE)
        if key not in counted:
            found = find_launches(part, run.operands)
            kernels = Explanation(tuple(describe_launch(f, current_target().platform) for f in found))
            counted[key] = part.plain_flops + kernels.flops, min(part.bytes, kernels.bytes_moved)
        return counted[key]

    return count


def _record(folder: Path, runs: Iterable[Run], whole_function: Callable[[], Any]) -> Path:
    """Trace one pass over the parts, and one call of the whole function."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # or the profiler's own Python calls would bury the operators
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        with jax.profiler.TraceAnnotation("part by part"):
            collections.deque(runs, maxlen=0)
        with jax.profiler.TraceAnnotation("the whole function"):
            jax.block_until_ready(whole_function())
    return max(folder.glob("plugins/profile/*/perfetto_trace.json.gz"), key=os.path.getmtime)


def _merge(rows: Sequence[Row], name: str, source: str) -> Row:
    totals = {f: sum(getattr(r, f) for r in rows) for f in ("calls", "seconds", "share", "flops", "bytes")}
    fraction = sum(row.roofline_fraction * row.seconds for row in rows) / totals["seconds"]
    return Row(name, source, rows[0].is_kernel, roofline_fraction=fraction, **totals)


def _slowest_first(rows: Iterable[Row]) -> tuple[Row, ...]:
    return tuple(sorted(rows, key=lambda row: -row.seconds))
