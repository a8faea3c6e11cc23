"""Time operators beside plain JAX: the work behind `zoo bench`."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zoo.core.cases import Case
from zoo.core.registry import Operator


def race(calls: Sequence[Callable[[], Any]], *, rounds: int) -> list[list[float]]:
    """The seconds that each call takes in each round.

    The calls take turns, so that a machine whose speed drifts slows them all alike. Each is made twice and
    timed the second time: by then it is compiled, and XLA has freed the memory of the call before it.
    """

    def seconds(call: Callable[[], Any]) -> float:
        jax.block_until_ready(call())  # JAX returns before the work is done
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    return [
        list(times) for times in zip(*([seconds(call) for call in calls] for _ in range(rounds)), strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Timing:
    """One benchmark. The times are medians, and `ratio` is the median of our time over the peer's."""

    operator: str
    case: str
    dtype: str
    seconds: float
    peer: str
    peer_seconds: float
    ratio: float
    flops: int


def bench_case(op: Operator, case: Case, *, rounds: int = 9) -> Timing:
    """Time an operator's forward pass against its peer or its reference, both under `jax.jit`."""
    arrays = case.arrays()
    ours, theirs = jax.jit(case.bind(op.fn)), jax.jit(case.bind(op.peer or op.reference))
    our_times, peer_times = race([lambda: ours(*arrays), lambda: theirs(*arrays)], rounds=rounds)
    return Timing(
        operator=op.name,
        case=case.name,
        dtype=case.dtype,
        seconds=statistics.median(our_times),
        peer="jax.nn" if op.peer else "XLA",
        peer_seconds=statistics.median(peer_times),
        ratio=statistics.median(a / b for a, b in zip(our_times, peer_times, strict=True)),
        flops=case.fill(op.flops)(*case.shapes()),
    )
