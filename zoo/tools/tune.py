"""`zoo.tune`: search for faster tiles, one axis at a time, and keep them for later calls."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.core import arguments, tile_cache
from zoo.core.config import override, settings
from zoo.core.jit import over_leaves
from zoo.core.operands import is_array, is_float
from zoo.core.target import current_target
from zoo.core.tile_cache import Tiles, Trial
from zoo.tools import plugins
from zoo.tools.bench import race
from zoo.tools.tables import Tabular, shape_text
from zoo.tools.tolerance import compare

# The search moves to a candidate that takes at most this share of the best time so far.
_PROMISING = 0.97
# The best one replaces the default if, in a fresh race, it takes at most this share in 3 rounds of 4.
_WINNING = 0.95


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One choice of tiles.

    Attributes:
        tiles: For each of `Tuning.kernels`, the tile of each axis that it cuts.
        seconds: The median time of a call.
        ratio: Its time over the default's, from races in which the two took turns.
        error: Why it was skipped, or None.
    """

    tiles: tuple[tuple[int, ...], ...]
    seconds: float | None = None
    ratio: float | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(Tabular):
    """What a search found. It prints as a table.

    Attributes:
        operator: The function's name.
        case: Its arguments' shapes, types and options.
        kernels: The launches that have tiles to tune, as the file names them.
        candidates: In the order tried. The first is the default.
        winner: The candidate that later calls use.
        finished: False if time ran out with candidates left to try.
        file: Where the winner is stored.
        names: For each kernel, the name of each axis, or None for one from `target.split`.
    """

    operator: str
    case: str
    kernels: tuple[str, ...]
    candidates: tuple[Candidate, ...]
    winner: Candidate
    finished: bool
    file: Path
    names: tuple[tuple[str | None, ...], ...]

    @property
    def speedup(self) -> float:
        """The default's time over the winner's."""
        return 1 / (self.winner.ratio or 1)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        def verdict(candidate: Candidate) -> str:
            if candidate is self.candidates[0]:
                return "default, kept" if candidate is self.winner else "default"
            if self.winner is self.candidates[0] and candidate.ratio and candidate.ratio < 1:
                return "not reliably faster"
            return "winner" if candidate is self.winner else candidate.error or ""

        rows = [
            [
                ", ".join(map(shape_text, c.tiles)),
                "" if c.seconds is None else f"{c.seconds * 1e3:.3g}",
                "" if c.ratio is None else f"{c.ratio:.2f}",
                verdict(c),
            ]
            for c in self.candidates
        ]
        if not self.finished:
            rows.append(["", "", "", "out of time"])
        named = ", ".join(" × ".join(name or "?" for name in names) for names in self.names)
        return [f"tiles: {named}" if any(map(any, self.names)) else "tiles", "ms", "time / default", ""], rows


def tune(fn: Callable[..., Any] | str, /, *args: Any, max_seconds: float = 30, **kwargs: Any) -> Tuning:
    """Find the fastest tiles for `fn(*args, **kwargs)` on this machine, and use them from now on.

    The search doubles and halves one axis at a time. A candidate is skipped if it does not compile, or if
    its values differ from those of the default tiles. The default stays unless a candidate is reliably 5%
    faster. The winner is stored for this device, back end and version of JAX, and each kernel's shapes, types
    and options, in `tiles.json` in your cache folder, or in the folder that `ZOO_CACHE_DIR` names.

    Args:
        fn: An operator or its name, a function under `zoo.tiled`, or any function that calls those, such
            as their `jax.grad`. JAX must be able to trace it.
        *args: Its arguments, with real arrays.
        max_seconds: No new candidate is started after this time.
        **kwargs: Its other arguments.

    Returns:
        The candidates and the winner, which print as a table.

    Examples:
        >>> x = jnp.ones((64, 64))
        >>> tuning = zoo.tune(zoo.matmul, x, x, max_seconds=1)
        >>> tuning.candidates[0].tiles, tuning.speedup >= 1
        (((64, 64, 64),), True)
    """
    fn = plugins.function(fn)
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves((args, kwargs))):
        raise TypeError("zoo.tune runs the function, so it needs real arrays. Call it outside jit and grad.")
    call, arrays = over_leaves(is_array, fn, args, kwargs)
    name, described = getattr(fn, "__name__", type(fn).__name__), tile_cache.describe_arguments(args, kwargs)
    return search(call, list(arrays.values()), name=name, case=described, max_seconds=max_seconds)


def search(
    fn: Callable[..., Any], arrays: Sequence[Any], *, name: str, case: str, max_seconds: float
) -> Tuning:
    """`tune` for a function of arrays alone."""
    if not 0 < arguments.number("max_seconds", max_seconds) < math.inf:
        raise ValueError(f"max_seconds must be a number above 0, but got {max_seconds}.")
    if (settings().target, settings().max_tile) != ("auto", None):
        raise ValueError("zoo.tune times real tiles on the real device. Call it outside zoo.config.")
    deadline, platform = time.monotonic() + max_seconds, current_target().platform
    # A file that cannot take the winner should stop the search now, not after it.
    tile_cache.store(platform, {})
    before = tile_cache.stored(platform)

    arrays = [jnp.asarray(x) for x in arrays]
    default = best = _Program(fn, arrays, {})
    default.lower()
    if not default.tiles:
        raise ValueError(
            f"{name} has no tiles to tune. The tuner varies the tiles that come from target.tiles: in a "
            "kernel of your own, take them from there, in a function decorated with @zoo.tiled."
        )
    # Ones and zeros hide most mistakes in tiling, so the values are also compared on noise.
    probes = [arrays, _noise_like(arrays)]
    expected = [jax.device_get(default.compiled(*probe)) for probe in probes]
    default.seconds, default.ratio = statistics.median(race([default.run], rounds=3)[0]), 1.0

    earlier = {call: before.get(call, cuts) for call, cuts in default.tiles.items()}
    tried, queue = [default], [earlier, *_neighbours(default.tiles)]
    # An earlier winner is tried however late it is, or a hurried search would throw it away.
    while queue and (queue[0] is earlier or time.monotonic() < deadline):
        program = _Program(fn, arrays, queue.pop(0))
        try:
            if any(program.tiles == other.tiles for other in tried):
                continue
            program.lower()
            # A target's rules can round two requests to one program, or round one out of reach.
            if any(program.text == other.text for other in tried) or not program.is_plausible:
                continue
            program.error = _difference([program.compiled(*probe) for probe in probes], expected)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            program.error = f"does not compile: {type(error).__name__}: {first_line:.200}"
        tried.append(program)
        if not program.error and program.race_against(best, least_rounds=3)[1] <= _PROMISING:
            best, queue = program, list(_neighbours(program.tiles))

    # The best of many noisy times is partly luck, so it has to win again.
    if best is not default and best.race_against(default, least_rounds=9)[2] > _WINNING:
        best = default
    tile_cache.store(platform, best.tiles)
    if best.tiles != earlier:
        jax.clear_caches()  # or functions that were compiled before would keep their old tiles

    kernels = tuple(default.tiles)
    candidates = tuple(program.as_candidate(kernels) for program in tried)
    names = tuple(tuple(cut.name for cut in cuts) for cuts in default.tiles.values())
    winner = candidates[tried.index(best)]
    return Tuning(name, case, kernels, candidates, winner, not queue, tile_cache.tiles_file(), names)


class _Program:
    """The function with one choice of tiles."""

    def __init__(self, fn: Callable[..., Any], arrays: Sequence[Any], tiles: Tiles) -> None:
        self._fn, self._arrays, self.tiles = fn, arrays, tiles
        self.text: str | None = None
        self.seconds: float | None = None
        self.ratio: float | None = None
        self.error: str | None = None

    def lower(self) -> None:
        """Trace it. `tiles` then holds what the launchers made of the request."""
        trial = Trial(self.tiles)  # part of jit's cache key, so that every launcher is traced afresh
        with override(trial=trial, pinned=current_target()):
            self._lowered = jax.jit(lambda *arrays: self._fn(*arrays)).lower(*self._arrays)
        self.tiles = {call: cuts for call, cuts in trial.made.items() if cuts}
        self.text = self._lowered.as_text()

    @property
    def is_plausible(self) -> bool:
        return all(cut.is_plausible for cuts in self.tiles.values() for cut in cuts)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        return self._lowered.compile()

    def run(self) -> Any:
        return self.compiled(*self._arrays)

    def race_against(self, rival: "_Program", *, least_rounds: int) -> list[float]:
        """Record its time, and give the quartiles of that over the rival's. Short calls get more rounds."""
        assert rival.seconds and rival.ratio
        rounds = max(least_rounds, min(int(least_rounds * 0.01 / rival.seconds), 200))
        ours, theirs = race([self.run, rival.run], rounds=rounds)
        quartiles = statistics.quantiles(
            [a / b for a, b in zip(ours, theirs, strict=True)], method="inclusive"
        )
        self.seconds, self.ratio = statistics.median(ours), quartiles[1] * rival.ratio
        return quartiles

    def as_candidate(self, kernels: Sequence[str]) -> Candidate:
        tiles = tuple(tuple(cut.tile for cut in self.tiles.get(call, ())) for call in kernels)
        return Candidate(tiles, self.seconds, self.ratio, self.error)


def _neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """The same tiles with one axis longer or shorter. The larger steps cross stretches where time is flat."""
    for factor in (2, 1 / 2, 4, 1 / 4):
        for call, cuts in tiles.items():
            for n, cut in enumerate(cuts):
                changed = dataclasses.replace(
                    cut, tile=min(math.ceil(cut.tile * factor), max(cut.size, cut.tile))
                )
                if changed != cut and changed.is_plausible:
                    yield {**tiles, call: [*cuts[:n], changed, *cuts[n + 1 :]]}


def _noise_like(arrays: Sequence[Any]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [
        jax.device_put(rng.standard_normal(x.shape, np.float32).astype(x.dtype), x.sharding)
        if is_float(x)
        else x
        for x in arrays
    ]


def _difference(got: Any, expected: Any) -> str | None:
    """What is wrong with a candidate's results, by the tolerances of `zoo.check`."""
    for ours, theirs in zip(jax.tree.leaves(jax.device_get(got)), jax.tree.leaves(expected), strict=True):
        if not np.array_equal(ours, theirs):
            wrong = compare("the result", ours, theirs).error > 1
            if wrong.any():
                return f"wrong values: {wrong.sum()} of {wrong.size} differ from the default's"
    return None
