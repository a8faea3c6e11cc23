"""Measure one row of the table: first the values, then the times."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from zoo.tools.bench import race
from zoo.tools.roofline import measure_roofline

PYTORCH, XLA = "PyTorch", "XLA"


@dataclasses.dataclass(frozen=True)
class Race:
    """Calls that do the same work.

    Attributes:
        ours: The zoo's call. It returns arrays, or what `jax.tree.leaves` turns into them.
        peers: The others, by name. The first is the one that the row's target speaks of.
        same_values: Whether all must return the same. A quantized model does not.
        tolerance: Of an array's length. PyTorch's own float32 sums over a batch are not much closer.
        work: The FLOPs and the bytes that no implementation could do without.
        peak_bytes: The memory that a call needs beyond its inputs, by the name of the caller.
        rounds: The most rounds, for a slow row.
    """

    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    same_values: bool = True
    tolerance: float = 1e-3
    work: tuple[int, int] | None = None
    peak_bytes: Callable[[], dict[str, int]] = dict
    rounds: int = 1000


@dataclasses.dataclass(frozen=True)
class Row:
    """`prepare` makes the inputs and compiles nothing. `target` is the highest ratio that the zoo aims at."""

    group: str
    name: str
    prepare: Callable[[], Race]
    target: float | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """Times are medians. A ratio is the median, over the rounds, of the zoo's time over a peer's."""

    group: str
    name: str
    target: float | None
    seconds: float
    peer_seconds: dict[str, float]
    ratios: dict[str, float]
    roofline_fraction: float | None
    compile_seconds: float
    peak_bytes: dict[str, int]

    @property
    def peer(self) -> str:
        return next(iter(self.ratios))

    @property
    def ratio(self) -> float:
        return self.ratios[self.peer]


def measure(row: Row, rounds: int) -> Result:
    contest = row.prepare()
    start = time.perf_counter()
    got = jax.block_until_ready(contest.ours())
    first_call = time.perf_counter() - start
    if contest.same_values:
        for peer, call in contest.peers.items():
            require_same(f"{row.group}, {row.name}", got, peer, call(), contest.tolerance)
    del got

    ours, *others = race([contest.ours, *contest.peers.values()], rounds=min(rounds, contest.rounds))
    theirs, seconds = dict(zip(contest.peers, others, strict=True)), statistics.median(ours)
    return Result(
        group=row.group,
        name=row.name,
        target=row.target,
        seconds=seconds,
        peer_seconds={peer: statistics.median(times) for peer, times in theirs.items()},
        ratios={peer: float(np.median(np.divide(ours, times))) for peer, times in theirs.items()},
        roofline_fraction=contest.work and measure_roofline().seconds(*contest.work) / seconds,
        compile_seconds=max(first_call - seconds, 0),
        peak_bytes=contest.peak_bytes(),
    )


def require_same(row: str, got: Any, peer: str, expected: Any, tolerance: float) -> None:
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        theirs = theirs.cpu().float() if hasattr(theirs, "cpu") else theirs  # a tensor
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        if ours.shape != theirs.shape:
            raise ValueError(f"{row}: the zoo gives shape {ours.shape}, and {peer} gives {theirs.shape}.")
        if not np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs):
            raise ValueError(f"{row}: the zoo's values differ from those of {peer}, so nothing was timed.")
