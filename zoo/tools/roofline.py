"""The roofline: how fast a machine computes, how fast its memory is, and what the two allow."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from zoo.core import arguments
from zoo.tools.bench import race
from zoo.tools.tables import Tabular, metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Roofline(Tabular):
    """The two limits of a machine. It prints as a table."""

    flops_per_second: float
    bytes_per_second: float
    name: str = "a chip"

    def __post_init__(self) -> None:
        for limit in ("flops_per_second", "bytes_per_second"):
            if not 0 < arguments.number(limit, getattr(self, limit)) < math.inf:
                raise ValueError(f"{limit} must be above 0 and finite, but got {getattr(self, limit)!r}.")

    @property
    def ridge(self) -> float:
        """The FLOPs per byte below which work waits for memory, and above which it waits for arithmetic."""
        return self.flops_per_second / self.bytes_per_second

    def seconds(self, flops: float, bytes: float) -> float:
        """The least time that this work can take, if moving and computing overlap perfectly."""
        return max(flops / self.flops_per_second, bytes / self.bytes_per_second)

    def plot(self, work: Mapping[str, Sequence[float]] | None = None) -> "Figure":
        """Draw the roofs, and a mark for each name's `(flops, bytes)` or `(flops, bytes, seconds)`."""
        from zoo.tools.plots import plot_roofline

        return plot_roofline(self, work or {})

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        limits = metric(self.flops_per_second, "FLOP/s"), metric(self.bytes_per_second, "B/s")
        ridge = f"{self.ridge:.3g} FLOPs per byte"
        return ["roofline of", "arithmetic", "memory", "ridge"], [[self.name, *limits, ridge]]


# The figures in Pallas's own table of chips, which `pltpu.get_tpu_info` reads. The arithmetic is bfloat16.
TPU_V5E = Roofline(197e12, 820e9, "TPU v5e")


@functools.cache
def measure_roofline() -> Roofline:
    """Measure the default device, once in a process. It takes about a second.

    Each limit is the best of five runs: a float32 matrix product by XLA, and adding 1 to an array that
    is too large for the caches.
    """
    n, elements = (1536, 2**25) if jax.default_backend() == "cpu" else (8192, 2**28)
    matrix, stream = jnp.ones((n, n), jnp.float32), jnp.zeros(elements, jnp.float32)
    multiply = jax.jit(jnp.matmul)
    # In place: with a fresh output, this would time how fast the system hands out pages.
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)

    def sweep() -> jax.Array:
        nonlocal stream
        stream = add_one(stream)
        return stream

    products, sweeps = race([lambda: multiply(matrix, matrix), sweep], rounds=5)
    return Roofline(2 * n**3 / min(products), 2 * stream.nbytes / min(sweeps), "this machine")


def given_or_measured(roofline: Roofline | None) -> Roofline:
    if roofline is not None and not isinstance(roofline, Roofline):
        raise TypeError(
            f"roofline must be a Roofline(flops_per_second, bytes_per_second), but got {roofline!r}. "
            "Import it from zoo.tools.roofline, or leave it out to measure this machine."
        )
    return roofline or measure_roofline()
